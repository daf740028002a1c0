"""Control's view of the schedulers: who is there, what each owns, and what they say of the workers."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from math import inf
from time import monotonic

from trimaran.control.controller import Controller
from trimaran.control.owners import Membership, WorkerReports, assign, group
from trimaran.control.state import Revision
from trimaran.wire import addresses
from trimaran.wire.proto import control_pb2

logger = logging.getLogger(__name__)


class Schedulers:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._state = state = controller.state
        options = controller.options
        # On one machine they are started again at the same addresses.
        replicas = range(0 if options.mesh.control_address else options.schedulers or 1)
        self._own = [addresses.scheduler_socket(options, replica) for replica in replicas]
        self._membership = Membership([*self._own, *state.owners.values()], monotonic())
        known = (
            control_pb2.WorkerReport(worker_id=each.worker_id, state=each.report)  # type: ignore[arg-type]
            for _, each in state.instances()
        )
        self._worker_reports = WorkerReports(known, monotonic())
        self._ties = {model: self._ties_of(model) for model in state.models()}
        self._tied: set[Hashable] = set()  # all that some model is tied to
        self._loads: Counter[str] = Counter()  # models by owner
        self._listed: list[str] = []
        self._timer: asyncio.TimerHandle | None = None
        controller.listeners.append(self._listen)
        controller.observers.append(self._observe)
        controller.describers.append(self._describe)
        controller.publishers.append(self._publish)
        self._assign()
        self._listen()

    async def once_any(self, load: Callable[[], Awaitable[None]]) -> None:
        """A worker that started before the first scheduler would know of nobody to dial."""
        await self._controller.until(lambda: self._listed)
        await load()

    def _listen(self) -> None:
        controller, now_s = self._controller, monotonic()
        reports = [follower.report for follower in controller.followers if follower.report.address]
        staying = {report.address for report in reports if not report.leaving}
        before = (self._membership.available, self._membership.absent)
        self._membership.update({report.address: report.address not in staying for report in reports}, now_s)
        if before != (self._membership.available, self._membership.absent):
            self._assign()

        workers = self._worker_reports.merge((worker for report in reports for worker in report.workers), now_s)
        controller.reconciler.reported(workers, now_s)
        controller.awaited = {model for report in reports for model in report.awaited}

        if self._timer:
            self._timer.cancel()
        if (wake_s := min(self._membership.wake_s(), self._worker_reports.wake_s())) < inf:
            self._timer = asyncio.get_running_loop().call_later(max(0.001, wake_s - now_s), self._ring)

    def _ring(self) -> None:
        self._listen()
        self._controller.changed()

    def _observe(self, model: str) -> None:
        if not self._state.of(model):
            if (ties := self._ties.pop(model, None)) is None:
                return
            if not ties and model not in self._tied and self._state.owners.get(model) in self._membership.available:
                self._loads[self._state.owners.pop(model)] -= 1  # none moves, and new models fill the gap
                self._controller.changed()
            else:
                self._assign()
        elif (ties := self._ties_of(model)) != self._ties.get(model):
            is_alone = not ties and model not in self._ties and model not in self._tied
            self._ties[model] = ties
            if is_alone and (available := self._membership.available):
                self._give(model, min(available, key=self._loads.__getitem__))
            else:
                self._assign()

    def _give(self, model: str, owner: str) -> None:
        """A new model that is tied to no other moves none, so the rest need not be looked at."""
        self._state.owners[model] = owner
        self._loads[owner] += 1
        self._controller.changed(model)

    def _ties_of(self, model: str) -> set[Hashable]:
        """An ensemble's tensors then stay in one process, and a resource is counted in one place."""
        ties: set[Hashable] = set()
        for config in (revision.config for revision in self._state.of(model)):
            ties.update(step.model_name for step in config.ensemble_scheduling.step)
            if self._controller.options.rate_limit.enabled:
                ties.update(("resource", each.name) for g in config.instance_group for each in g.rate_limiter.resources)
        return ties

    def _assign(self) -> None:
        state, available, absent = self._state, self._membership.available, self._membership.absent
        if not (available or absent):
            absent = self._own
        before, owners = state.owners, assign(group(self._ties), state.owners, available, absent)
        self._loads, self._tied = Counter(owners.values()), set[Hashable]().union(*self._ties.values())
        listed = sorted({*available, *absent, *owners.values()})
        if (owners, listed) == (before, self._listed):
            return
        state.owners, self._listed = owners, listed
        changed = [model for model, owner in owners.items() if owner != before.get(model)]
        moves = Counter((before[model], owners[model]) for model in changed if model in before)
        for (source, target), count in moves.items():
            logger.info("moving %d model(s) from the scheduler at %s to the one at %s", count, source, target)
        self._controller.changed(*changed)

    def _describe(self, revision: Revision, message: control_pb2.Revision) -> None:
        message.scheduler_id = self._state.owners.get(revision.model, "")

    def _publish(self, catalog: control_pb2.Catalog) -> None:
        catalog.schedulers.extend(control_pb2.Scheduler(id=address, address=address) for address in self._listed)
