"""The calls that the Ray launchers make to Ray. All of them block."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias, cast

import ray
from ray.core.generated.gcs_pb2 import GcsNodeInfo
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trimaran.cluster.ray_actor import WorkerActor
from trimaran.cluster.ray_files import POOL_LABEL, RayFiles

Actor: TypeAlias = Any  # Ray makes a handle's methods at run time

_HEAD_TIMEOUT_S = 10


class RayDriver:
    def __init__(self, files: RayFiles) -> None:
        # It prints a paragraph for every actor that ends. The launcher reports exits itself.
        ray._private.worker.listen_error_messages = lambda *_, **__: None
        # Of the Ray nodes on this host, use our own.
        ray._private.services.find_node_ids = lambda: {files.node_id.read_text()}
        ray.init(
            files.address.read_text(),
            namespace="trimaran",
            log_to_driver=False,
            logging_level=logging.ERROR,
            job_config=JobConfig(_client_job=True),  # or Ray puts our working directory on the actors' import path
        )
        self._node_id = ray.get_runtime_context().get_node_id()
        self._actor_class = ray.remote(WorkerActor)

    def labelled_nodes(self) -> dict[str, dict[str, str]]:
        """The labels of the living nodes that are meant for Trimaran, by id. Raises while the head is away."""
        # Not `ray.nodes()`, which aborts the process when a new head answers.
        gcs = ray._private.worker.global_worker.gcs_client
        alive = gcs.get_all_node_info(timeout=_HEAD_TIMEOUT_S, state_filter=GcsNodeInfo.GcsNodeState.ALIVE)
        return {node_id.hex(): dict(node.labels) for node_id, node in alive.items() if POOL_LABEL in node.labels}

    def create(self, name: str, node_id: str = "") -> Actor:
        """On this host, unless a node is named. Raises ValueError if the name is taken."""
        return self._actor_class.options(
            name=name,
            lifetime="detached",
            num_cpus=0,
            max_restarts=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id or self._node_id, soft=False),
        ).remote()

    def find(self, name: str) -> Actor | None:
        try:
            return ray.get_actor(name)
        except ValueError:
            return None

    def pid(self, actor: Actor) -> int:
        """0 until the actor's process is up."""
        return int(ray._private.state.actors(actor._actor_id.hex())["Pid"])

    def when_idle(self, actor: Actor) -> Future[Any]:
        """Done when the actor is up and runs no worker. Fails when the actor dies."""
        return cast(Future[Any], actor.__ray_ready__.remote().future())

    def run(self, actor: Actor, main: Callable[[str], object], spec_json: str, output_fifo: str) -> Future[Any]:
        """Fails when the actor dies, which is the only way that it ends."""
        return cast(Future[Any], actor.run.remote(main, spec_json, output_fifo).future())

    def run_on_node(self, worker_id: str, node_id: str, spec_json: str, run_dir: str) -> Future[Any]:
        """Fails when the actor dies, or is out of reach."""
        try:
            actor = self.create(worker_id, node_id)
        except ValueError:  # left by a control whose state is lost
            self.kill(worker_id)
            actor = self.create(worker_id, node_id)
        return cast(Future[Any], actor.run_on_node.remote(worker_id, spec_json, run_dir).future())

    def run_agent(self, node_id: str, spec_json: str) -> Future[Any] | None:
        """None if the node has an agent already. Fails when the agent ends."""
        name = f"agent of {node_id}"
        if self.find(name):
            return None
        return cast(Future[Any], self.create(name, node_id).run_agent.remote(spec_json).future())

    def kill(self, name: str) -> None:
        if actor := self.find(name):
            ray.kill(actor)
