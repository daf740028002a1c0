"""Carries the state out: saves it, starts and kills workers, and publishes the catalog."""

import asyncio
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from time import monotonic

import msgspec
from msgspec.structs import replace

from trimaran.cluster.gpus import GpuProbe
from trimaran.cluster.launcher import Launcher
from trimaran.control.catalog import build_catalog
from trimaran.control.gpu_pool import GpuPool
from trimaran.control.reconciler import Kill, Reconciler, Start
from trimaran.control.state import INSPECTING, LOADING, State
from trimaran.model.options import FINALIZE_PATIENCE_S, ServerOptions, WorkerSpec
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto import control_pb2
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

# A follower that is frozen must not hold up management calls for ever.
_FOLLOWER_PATIENCE_S = 10


@dataclass(eq=False)
class Follower:
    role: int
    applied_number: int = 0


class Controller:
    """Whoever edits `state` calls `changed` or awaits `applied`."""

    def __init__(self, options: ServerOptions, launcher: Launcher) -> None:
        self._options = options
        self._launcher = launcher
        self._state_file = Path(options.run_dir, "control.state")
        self.state = State.restore(self._state_file)
        self.reconciler = Reconciler(self.state, max(options.exit_timeout_s, FINALIZE_PATIENCE_S))
        self.gpus = GpuPool(GpuProbe(), options.gpu, self.state)
        self.snapshots_dir = Path(options.run_dir, "snapshots")
        self.catalog = control_pb2.Catalog()
        self.followers: set[Follower] = set()
        self.loading: Counter[str] = Counter()
        self.awaited: set[str] = set()
        self._folders_in_use = {revision.folder for revision in self.state.revisions.values()}
        self._can_launch = False
        self.is_stopping = False
        self._wake: asyncio.Handle | None = None
        self._progress = asyncio.Event()
        for revision in self.state.revisions.values():
            if revision.phase in (INSPECTING, LOADING):  # the call that wanted it ended with the previous control
                self.reconciler.abandon(revision)

    async def connect(self) -> None:
        """Until this returns, catalogs are published but no worker is started."""
        self.changed()
        await self._launcher.connect(self._worker_exited)
        self._launcher.adopt(self._worker_ids())
        self._can_launch = True
        self.changed()

    def changed(self) -> None:
        if self._wake:
            self._wake.cancel()
        self._wake = asyncio.get_running_loop().call_soon(self._settle)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._progress.wait()

    async def applied(self) -> None:
        """Publish the state, and wait until every connected follower has applied it."""
        self._settle()
        number = self.catalog.number
        with suppress(TimeoutError):
            async with asyncio.timeout(_FOLLOWER_PATIENCE_S):
                await self.until(lambda: all(follower.applied_number >= number for follower in self.followers))

    def hear(self, follower: Follower, report: control_pb2.Report) -> None:
        if report.epoch == self.state.epoch:
            follower.applied_number = report.number
        if report.role == control_pb2.Report.ROLE_SCHEDULER:
            self.reconciler.reported(report.workers, monotonic())
            self.awaited = set(report.awaited)
            self.changed()
        self.notify()

    def notify(self) -> None:
        """Have every `until` look again."""
        self._progress.set()
        self._progress = asyncio.Event()

    def release_snapshot(self, folder: Path) -> None:
        """Its load has ended. It goes once no revision uses it."""
        self._folders_in_use.add(str(folder))
        self.changed()

    async def stop(self) -> None:
        self.is_stopping = True
        for revision in self.state.revisions.values():
            self.reconciler.abandon(revision)
        self.changed()
        try:
            async with asyncio.timeout(FINALIZE_PATIENCE_S):
                await self.until(lambda: not self._can_launch or not self._worker_ids())
        except TimeoutError:
            models = sorted({revision.model for revision in self.state.revisions.values() if revision.slots})
            logger.warning("killing the workers of %s, which did not stop in %d s", models, FINALIZE_PATIENCE_S)

    def _worker_ids(self) -> list[str]:
        return [*self.state.dismissed, *(slot.worker_id for _, slot in self.state.slots() if slot.worker_id)]

    def _worker_exited(self, worker_id: str, how: str) -> None:
        self.reconciler.exited(worker_id, how, monotonic())
        self.changed()

    def _settle(self) -> None:
        actions = self.reconciler.step(monotonic()) if self._can_launch else []
        try:
            self.state.save(self._state_file)
        except OSError as error:
            logger.error("cannot save the state, so a restart of control would forget recent changes: %s", error)
        for action in actions:
            if isinstance(action, Kill):
                self._launcher.kill(action.worker_id)
            else:
                self._launcher.start(action.slot.worker_id, msgspec.json.encode(self._worker_spec(action)).decode())

        catalog = build_catalog(self.state, self.loading, self.is_stopping)
        catalog.number = self.catalog.number
        if catalog != self.catalog:
            catalog.number += 1
            self.catalog = catalog
        self._remove_unused_snapshots()
        self.notify()

        if self._wake:
            self._wake.cancel()
        if self._can_launch and (wake_s := self.reconciler.wake_s()) < inf:
            self._wake = asyncio.get_running_loop().call_later(max(0.001, wake_s - monotonic()), self._settle)

    def _worker_spec(self, start: Start) -> WorkerSpec:
        revision, config, by_backend = start.revision, start.revision.config, self._options.backend_options
        return WorkerSpec(
            worker_id=start.slot.worker_id,
            scheduler_socket=str(self._options.scheduler_socket),
            model=revision.model,
            version=revision.version,
            folder=revision.folder,
            backend=config.backend,
            backend_options=by_backend.get("", {}) | by_backend.get(config.backend, {}),
            threads=start.slot.threads,
            log=replace(self._options.log, **self.state.log_settings),
            gpu=self.gpus.access(config.backend, start.slot.place),
            config_to_complete=json.dumps(config_to_dict(config)) if revision.phase == INSPECTING else "",
        )

    def _remove_unused_snapshots(self) -> None:
        unused = self._folders_in_use - {revision.folder for revision in self.state.revisions.values()}
        self._folders_in_use -= unused
        for folder in unused:
            spawn(asyncio.to_thread(shutil.rmtree, Path(folder).parent, ignore_errors=True))
