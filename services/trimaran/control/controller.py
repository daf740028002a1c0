"""Carries the state out: saves it, starts and kills workers, and publishes the catalog."""

import asyncio
import json
import logging
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from pathlib import Path
from time import monotonic

import msgspec
from msgspec.structs import replace

from trimaran.cluster.launcher import Launcher
from trimaran.control.catalog import CatalogBuilder
from trimaran.control.environment import environment_spec
from trimaran.control.placement.gpu_pool import GpuPool
from trimaran.control.placement.placer import Placer
from trimaran.control.reconciler import Kill, Reconciler, Start
from trimaran.control.state import INSPECTING, LOADING, SERVING, Revision
from trimaran.control.storage.state_file import StateFile
from trimaran.model.options import FINALIZE_TIMEOUT_S, ServerOptions, WorkerSpec
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto import control_pb2
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

# A follower that is frozen must not hold up management calls for ever.
_FOLLOWER_TIMEOUT_S = 10
# A catalog travels whole, so a large one is sent less often, with more changes in it.
_PAUSE_FOR_EACH_REVISION_S = 0.0002
_ANY_GPU_IDS = tuple(range(64))

# Given the revisions that have loaded and those that they would replace. It raises ServingError to refuse them, or
# says whether they are to be candidates until `promote` or `reject`.
Gate = Callable[[list[Revision], list[Revision]], Awaitable[bool]]


class _Topic(Enum):
    ANYTHING = auto()
    NODES = auto()


@dataclass(eq=False)
class Follower:
    role: int
    applied_number: int = 0
    report: control_pb2.Report = field(default_factory=control_pb2.Report)  # its last


async def _open_gate(_new: list[Revision], _replaced: list[Revision]) -> bool:
    return False


class Controller:
    """Whoever edits `state` calls `changed` or awaits `applied`, and names the models whose revisions it edited."""

    def __init__(self, options: ServerOptions, launcher: Launcher) -> None:
        self.options = options
        self.is_cluster = bool(options.ray_address)  # nodes come and go
        self._launcher = launcher
        self._state_file = StateFile(options.control_dir / "control.state")
        self.state = self._state_file.restore(may_have_predecessor=self.is_cluster)
        self.reconciler = Reconciler(self.state, max(options.exit_timeout_s, FINALIZE_TIMEOUT_S))
        self.placer = Placer(self.state)
        self.gpus = GpuPool(launcher, options.gpu, self.state, self.placer.fleet)
        self.snapshots_dir = options.control_dir / "snapshots"
        self.followers: set[Follower] = set()
        self.loading: Counter[str] = Counter()
        self.waiting = self.state.waiting
        self.is_stopping = False

        self._catalog = CatalogBuilder(self.state)
        self.describers = self._catalog.describers  # each adds to a revision's entry, when its model has changed
        self.publishers = self._catalog.publishers  # each adds to the rest of the catalog, after `changed`
        self.observers: list[Callable[[str], None]] = []  # told of each model that changed, before that is saved
        self.listeners: list[Callable[[], None]] = []  # told when a scheduler has reported or a follower has gone
        self.gate: Gate = _open_gate

        self._awaited: set[str] = set()
        self._released_folders = set(self.state.folder_users)
        self._can_launch = False
        self._was_edited = True  # by more than news of workers and nodes
        self._wake: asyncio.Handle | None = None
        self._progress: dict[str | _Topic, asyncio.Event] = {}
        self._take_over()

    @property
    def catalog(self) -> control_pb2.Catalog:
        return self._catalog.catalog

    @property
    def awaited(self) -> set[str]:
        """The models that a loading model has called. One that joins them counts as changed, for `until`."""
        return self._awaited

    @awaited.setter
    def awaited(self, models: set[str]) -> None:
        self._announce(models - self._awaited)
        self._awaited = models

    async def connect(self) -> None:
        """Until this returns, catalogs are published but no worker is started."""
        self.changed()
        await self._launcher.connect(self._worker_exited, self._nodes_changed)
        self._launcher.adopt([*self.state.dismissed, *self.reconciler.workers])
        self._can_launch = True
        self._nodes_changed()
        self.changed(*self.state.models())

    def changed(self, *models: str) -> None:
        self.state.touched.update(models)
        self._was_edited = True
        self.settle_soon()

    def settle_soon(self) -> None:
        """Less than `changed`: for news that the reconciler or the placer has been given."""
        if self._wake:
            self._wake.cancel()
        self._wake = asyncio.get_running_loop().call_soon(self._settle)

    async def applied(self, *models: str) -> None:
        """Publish the state, and wait until every connected follower has applied it."""
        self.changed(*models)
        self._settle()
        number = self._catalog.number
        with suppress(TimeoutError):
            async with asyncio.timeout(_FOLLOWER_TIMEOUT_S):
                await self.until(lambda: all(follower.applied_number >= number for follower in self.followers))

    async def until(self, condition: Callable[[], object], model: str = "") -> None:
        """The condition is tested whenever that model changes, or without one whenever anything does."""
        await self._until(condition, model or _Topic.ANYTHING)

    async def until_nodes(self, condition: Callable[[], object]) -> None:
        await self._until(condition, _Topic.NODES)

    async def gpu_ids(self) -> tuple[int, ...]:
        """Those that a config may name. In a cluster that depends on the model's pool, which its rollout checks."""
        if self.is_cluster:
            return _ANY_GPU_IDS
        await self.until_nodes(lambda: self.placer.nodes)
        return self.placer.fleet.gpu_ids(None)

    async def catalogs(self) -> AsyncIterator[control_pb2.Catalog]:
        """For one follower: the newest, again and again."""
        sent = 0
        while True:
            await self.until(lambda: self._catalog.number > sent)  # noqa: B023 (called at once)
            sent, pause_s = self._catalog.number, len(self.state.revisions) * _PAUSE_FOR_EACH_REVISION_S
            yield self.catalog
            await asyncio.sleep(pause_s)

    def hear(self, follower: Follower, report: control_pb2.Report) -> None:
        follower.report = report
        if report.epoch == self.state.epoch:
            follower.applied_number = report.number
        if report.role == control_pb2.Report.ROLE_SCHEDULER:
            self._tell_listeners()
        self.notify()

    def drop(self, follower: Follower) -> None:
        self.followers.discard(follower)
        self._tell_listeners()
        self.notify()

    def notify(self) -> None:
        """Have every `until` that names no model look again."""
        self._announce([_Topic.ANYTHING])

    def promote(self, model: str) -> None:
        candidates = self.state.candidates(model)
        replaced_ids = {revision_id for candidate in candidates for revision_id in candidate.replaces}
        for revision in self.state.of(model):
            if revision.id in replaced_ids:
                self.reconciler.abandon(revision)
        for candidate in candidates:
            candidate.phase, candidate.replaces = SERVING, []
        self.changed(model)

    def reject(self, model: str) -> None:
        for candidate in self.state.candidates(model):
            self.reconciler.abandon(candidate)
        self.changed(model)

    def unload(self, model: str) -> None:
        for revision in self.state.live(model):
            self.reconciler.abandon(revision)
        self.state.totals.pop(model, None)
        self.changed(model)

    def release_snapshot(self, folder: Path) -> None:
        """Its load has ended. It goes once no revision uses it."""
        self._released_folders.add(str(folder))
        self._remove_if_unused(str(folder))

    async def stop(self) -> None:
        self.is_stopping = True
        for revision in self.state.revisions.values():
            self.reconciler.abandon(revision)
        self.changed()
        self._announce([_Topic.NODES])
        try:
            async with asyncio.timeout(FINALIZE_TIMEOUT_S):
                await self.until(lambda: not self._can_launch or not (self.state.dismissed or self.reconciler.workers))
        except TimeoutError:
            models = sorted({revision.model for revision in self.state.revisions.values() if revision.all_instances})
            logger.warning("killing the workers of %s, which did not stop in %d s", models, FINALIZE_TIMEOUT_S)

    def _take_over(self) -> None:
        """The calls that were in progress ended with the previous control."""
        self.reconciler.resume(monotonic())
        for revision in self.state.revisions.values():
            if revision.phase in (INSPECTING, LOADING):
                self.reconciler.abandon(revision)
            self.placer.withdraw(revision)

    async def _until(self, condition: Callable[[], object], topic: str | _Topic) -> None:
        while not condition():
            await self._progress.setdefault(topic, asyncio.Event()).wait()

    def _announce(self, topics: Iterable[str | _Topic]) -> None:
        for topic in topics:
            if event := self._progress.pop(topic, None):
                event.set()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()
        self.settle_soon()

    def _nodes_changed(self) -> None:
        if self._can_launch or not self.is_cluster:  # a cluster's nodes are all known only once it is connected
            self.placer.nodes_changed(self._launcher.nodes)
            self._announce([_Topic.NODES])
            self.settle_soon()

    def _worker_exited(self, worker_id: str, how: str) -> None:
        self.reconciler.exited(worker_id, how, monotonic())
        self.settle_soon()

    def _settle(self) -> None:
        state, actions = self.state, []
        if self._can_launch:
            self.placer.step()
            actions = self.reconciler.step(monotonic())
        models, removed = state.take_changes()
        for model in sorted(models):
            for observe in self.observers:
                observe(model)
        models |= state.touched  # an observer's edits are published with their cause, and reconciled in the next turn
        revisions = [*removed, *(revision for model in models for revision in state.of(model))]
        was_edited, self._was_edited = self._was_edited, False

        self._state_file.save(state, revisions, all_fields=was_edited)
        self._catalog.update_revisions(revisions, self._node_name, self.is_stopping)
        if was_edited:
            self._catalog.update_head(self.loading)
        for action in actions:
            if isinstance(action, Kill):
                self._launcher.kill(action.worker_id)
            else:
                spec_json = msgspec.json.encode(self._worker_spec(action)).decode()
                self._launcher.start(action.instance.worker_id, spec_json, action.instance.spec.node)
        for revision in removed:
            self._remove_if_unused(revision.folder)
            self._remove_version(revision.model, revision.version)
        self._announce([*models, _Topic.ANYTHING])

        if self._wake:
            self._wake.cancel()
        if state.touched or self._was_edited:
            self.settle_soon()
        elif self._can_launch and (wake_s := self.reconciler.wake_s()) < inf:
            self._wake = asyncio.get_running_loop().call_later(max(0.001, wake_s - monotonic()), self._settle)

    def _node_name(self, node_id: str) -> str:
        return node.name if (node := self.placer.nodes.get(node_id)) else ""

    def _worker_spec(self, start: Start) -> WorkerSpec:
        revision, config, by_backend = start.revision, start.revision.config, self.options.backend_options
        owner = self.state.owners.get(revision.model, "")
        others = (scheduler.address for scheduler in self._catalog.schedulers)
        return WorkerSpec(
            worker_id=start.instance.worker_id,
            schedulers=[address for address in dict.fromkeys([owner, *others]) if address],
            mesh=self.options.mesh,
            model=config.name,
            version=revision.version,
            folder=revision.folder,
            backend=config.backend,
            backend_options=by_backend.get("", {}) | by_backend.get(config.backend, {}),
            threads=start.instance.threads,
            log=replace(self.options.log, **self.state.log_settings),
            gpu=self.gpus.access(config.backend, start.instance.spec),
            is_first_load=revision.phase in (INSPECTING, LOADING),
            environment=environment_spec(config, revision.settings, self.options),
            config_to_complete=json.dumps(config_to_dict(config)) if revision.phase == INSPECTING else "",
        )

    def _remove_version(self, model: str, version: int) -> None:
        """From the snapshots of the model's other versions, unless it is served still."""
        others = self.state.of(model)
        if all(each.version != version for each in others):
            for folder in self._released_folders.intersection(each.folder for each in others):
                spawn(asyncio.to_thread(shutil.rmtree, Path(folder, str(version)), ignore_errors=True))

    def _remove_if_unused(self, folder: str) -> None:
        if folder in self._released_folders and folder not in self.state.folder_users:
            self._released_folders.remove(folder)
            spawn(asyncio.to_thread(shutil.rmtree, Path(folder).parent, ignore_errors=True))
