"""Runs each worker in a named, detached actor, on one of the labelled nodes of a Ray cluster."""

import asyncio
import logging
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from trimaran.cluster.actor_agent import encode_agent_spec
from trimaran.cluster.launcher import OnExit
from trimaran.cluster.membership import LOST, Membership
from trimaran.cluster.nodes import NVML_TIMEOUT_S, Node
from trimaran.cluster.ray_files import AGENT_LABEL, POOL_LABEL, RayFiles, keeps_ray_credentials
from trimaran.cluster.ray_thread import RayThread
from trimaran.host.nvml import Memory
from trimaran.model.options import ServerOptions
from trimaran.telemetry.prometheus import Family, Labels, Page
from trimaran.wire.proto.control_pb2 import NodeOrder, NodeReport
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

NODES = Family("trimaran_nodes", "gauge", "Nodes that control knows, by pool and by whether they drain")

_TICK_S = 1
_FIRST_REPORTS_TIMEOUT_S = 15  # at start-up, for the agents of the nodes that Ray knows
_EXIT_REPORT_TIMEOUT_S = 2  # an agent can tell how a worker ended, and Ray only that it did
_AGENT_RETRY_S = 10
_STOP_AGENTS_TIMEOUT_S = 2


class ClusterLauncher:
    """Each node's agent fetches the files of the workers there, and watches their processes."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._files = RayFiles(Path(options.run_dir))
        self._ray = RayThread(self._files)
        self._membership = Membership(self._worker_exited, self._nodes_changed)
        self._on_exit: OnExit = lambda *_: None
        self._on_nodes_changed: Callable[[], None] = lambda: None
        self._labelled: dict[str, dict[str, str]] = {}  # as Ray last told
        self._logged: dict[str, Node] = {}
        self._readings: dict[str, int] = {}  # by node: the number of the reading of its GPUs that is awaited
        self._last_reading = secrets.randbits(48)  # so that it differs from an earlier control's
        self._actor_agents: dict[str, asyncio.Task[None]] = {}
        self._is_closing = False
        self._progress = asyncio.Event()
        self.has_joined = False

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._membership.nodes

    async def connect(self, on_exit: OnExit, on_nodes_changed: Callable[[], None]) -> None:
        await self._ray.connect(keep_credentials=keeps_ray_credentials(self._options))
        self._labelled = await self._ray.call(self._ray.driver.labelled_nodes)
        spawn(self._follow_ray())
        spawn(self._tick())
        with suppress(TimeoutError):
            await self._until(
                lambda: not any(map(self._membership.is_awaited, self._labelled)), _FIRST_REPORTS_TIMEOUT_S
            )
        if not self.nodes:
            logger.info("waiting for a node: run `trimaran node`, or give a Ray node the label %s=POOL", POOL_LABEL)
        self._on_exit, self._on_nodes_changed, self.has_joined = on_exit, on_nodes_changed, True
        on_nodes_changed()

    def start(self, worker_id: str, spec_json: str, node_id: str) -> None:
        if node_id not in self.nodes:
            asyncio.get_running_loop().call_soon(self._on_exit, worker_id, LOST)
            return
        self._membership.started(worker_id, node_id)
        run_dir = self._membership.members[node_id].report.run_dir
        spawn(
            self._watch(worker_id, self._ray.call(self._ray.driver.run_on_node, worker_id, node_id, spec_json, run_dir))
        )

    def adopt(self, worker_ids: Iterable[str]) -> None:
        for worker_id in self._membership.adopt(worker_ids):
            asyncio.get_running_loop().call_soon(self._worker_exited, worker_id, "is gone")

    def kill(self, worker_id: str) -> None:
        self._membership.kill(worker_id)
        self._ray.kill(worker_id)
        self._notify()

    async def gpu_memories(self, node_id: str) -> dict[int, Memory]:
        members = self._membership.members
        if node_id not in self.nodes or not self.nodes[node_id].gpus:
            return {}
        self._last_reading += 1
        asked = self._readings[node_id] = self._last_reading
        self._notify()

        def has_answered() -> bool:
            return node_id not in members or asked <= members[node_id].report.reading <= self._last_reading

        try:
            await self._until(has_answered, NVML_TIMEOUT_S)
        finally:
            if self._readings.get(node_id) == asked:
                del self._readings[node_id]
        gpus = members[node_id].report.gpus.items() if node_id in members else ()
        return {gpu_id: Memory(gpu.total_bytes, gpu.free_bytes) for gpu_id, gpu in sorted(gpus) if gpu.total_bytes}

    async def stop_agents(self) -> None:
        """Ends the agents that this server started, which would otherwise wait a minute for it to come back."""
        self._is_closing = True
        self._notify()
        members = self._membership.members.values()
        with suppress(TimeoutError):
            await self._until(lambda: not any(member.report.started_by for member in members), _STOP_AGENTS_TIMEOUT_S)

    def metrics(self) -> str:
        page = Page()
        counts = Counter((node.pool, "draining" if node.is_draining else "active") for node in self.nodes.values())
        for (pool, state), count in sorted(counts.items()):
            page.add(NODES, Labels([("pool", pool), ("state", state)]), count)
        return page.text()

    async def answer_report(self, report: NodeReport) -> NodeOrder:
        """Answers when the order changes, or after a tick."""

        def order() -> NodeOrder:
            found = self._membership.order_for(report.id)
            found.reading = self._readings.get(report.id, 0)
            found.may_leave |= self._is_closing and bool(report.started_by)
            return found

        if report.output:
            sys.stderr.buffer.write(report.output)
            sys.stderr.buffer.flush()
        if report.started_by not in ("", self._options.run_dir):  # an earlier server's
            await asyncio.sleep(_TICK_S)
            return NodeOrder(may_leave=True)
        before = order()
        self._membership.apply_report(report)
        self._notify()
        if not report.is_leaving and before.reading in (0, report.reading):
            with suppress(TimeoutError):
                await self._until(lambda: order() != before, _TICK_S)
        elif not report.is_leaving:
            await asyncio.sleep(_TICK_S / 20)  # it may have the order already, and be waiting for NVML
        return order()

    async def _watch(self, worker_id: str, launch: "asyncio.Future[Any]") -> None:
        try:
            await asyncio.wrap_future(await launch)
        except Exception as error:
            await asyncio.sleep(_EXIT_REPORT_TIMEOUT_S)
            self._membership.lost_by_ray(worker_id, f"was lost by Ray: {_last_line(error)}")

    async def _follow_ray(self) -> NoReturn:
        """On a thread of its own, since the question takes long while the head is away."""
        is_away = False
        while True:
            await asyncio.sleep(_TICK_S)
            try:
                self._labelled = await asyncio.to_thread(self._ray.driver.labelled_nodes)
                is_away = False
            except Exception:
                if not is_away:
                    logger.warning("Ray's head at %s is away or new, so no worker can start", self._options.ray_address)
                is_away = True

    async def _tick(self) -> NoReturn:
        while True:
            self._membership.tick(self._labelled)
            for node_id, labels in self._labelled.items():
                if (
                    AGENT_LABEL not in labels
                    and node_id not in self._actor_agents
                    and self._membership.is_awaited(node_id)
                ):
                    self._actor_agents[node_id] = spawn(self._run_actor_agent(node_id, labels[POOL_LABEL]))
            self._notify()
            await asyncio.sleep(_TICK_S)

    async def _run_actor_agent(self, node_id: str, pool: str) -> None:
        try:
            spec = encode_agent_spec(self._options, node_id, pool)
            if not self._is_closing and (life := await self._ray.call(self._ray.driver.run_agent, node_id, spec)):
                await asyncio.wrap_future(life)
        except Exception as error:
            if not self._is_closing and node_id in self._labelled:
                logger.error(
                    "the agent on Ray node %s has ended: %s; check that this version of Trimaran is installed there",
                    node_id[:8],
                    _last_line(error),
                )
                await asyncio.sleep(_AGENT_RETRY_S)
        finally:
            del self._actor_agents[node_id]

    def _worker_exited(self, worker_id: str, how: str) -> None:
        self._ray.kill(worker_id)  # it may never have reached its node's agent
        self._on_exit(worker_id, how)
        self._notify()

    def _nodes_changed(self) -> None:
        for node_id, node in self._logged.items():
            if node_id not in self.nodes:
                logger.info("node '%s' has left the pool '%s'", node.name, node.pool)
        for node_id, node in self.nodes.items():
            if node_id not in self._logged:
                has = f"{node.cpus} CPUs, {node.memory_bytes / 2**30:.1f} GiB, {len(node.gpus)} GPUs"
                logger.info("node '%s' has joined the pool '%s' (%s)", node.name, node.pool, has)
            if node.is_draining and node != self._logged.get(node_id):
                logger.info("node '%s' is draining", node.name)
        self._logged = dict(self.nodes)
        self._on_nodes_changed()

    def _notify(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

    async def _until(self, condition: Callable[[], object], timeout_s: float) -> None:
        async with asyncio.timeout(timeout_s):
            while not condition():
                await self._progress.wait()


def _last_line(error: Exception) -> str:
    """Ray's errors hold a traceback."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
