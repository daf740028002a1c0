"""Keeps the workers in step with the wanted state. It does no I/O: it is given events and the time."""

import logging
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from trimaran.control.state import DRAINING, INSPECTING, Revision, Slot, State
from trimaran.wire.proto.control_pb2 import WorkerReport

logger = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.25
LONGEST_BACK_OFF_S = 10.0
# A worker that was ready for this long had not been crashing in a loop.
STABLE_S = 10.0


class Start(NamedTuple):
    revision: Revision
    slot: Slot


class Kill(NamedTuple):
    worker_id: str


class Reconciler:
    def __init__(self, state: State, stop_grace_s: float) -> None:
        self._state = state
        self._stop_grace_s = stop_grace_s
        self._killed: set[str] = set()

    def reported(self, reports: Iterable[WorkerReport], now_s: float) -> None:
        """The scheduler's whole view. A worker that it leaves out has not connected to it yet."""
        by_worker = {report.worker_id: report for report in reports}
        for revision, slot in self._state.slots():
            report = by_worker.get(slot.worker_id, WorkerReport())
            if report.state == slot.report:
                continue
            slot.report, slot.kill_at_s = report.state, None
            if report.state == WorkerReport.STATE_INSPECTED:
                revision.completed_config_json = report.detail
            elif report.state == WorkerReport.STATE_READY:
                slot.is_proven, slot.problem, slot.ready_since_s = True, "", now_s
            elif report.state == WorkerReport.STATE_FAILED:
                slot.problem, slot.kill_at_s = report.detail, now_s
            elif report.state == WorkerReport.STATE_STOPPING:
                slot.kill_at_s = now_s + self._stop_grace_s

    def exited(self, worker_id: str, how: str, now_s: float) -> None:
        was_killed = worker_id in self._killed
        self._killed.discard(worker_id)
        if worker_id in self._state.dismissed:
            self._state.dismissed.remove(worker_id)
        for revision, slot in self._state.slots():
            if slot.worker_id == worker_id:
                self._vacate(revision, slot, how, was_killed, now_s)

    def abandon(self, revision: Revision) -> None:
        """A load has failed. Instances that did load stop in good order."""
        if revision.phase == INSPECTING:
            self._state.dismissed += [slot.worker_id for slot in revision.slots if slot.worker_id]
            revision.slots.clear()
        revision.phase = DRAINING

    def step(self, now_s: float) -> list[Start | Kill]:
        actions: list[Start | Kill] = []
        doomed = list(self._state.dismissed)
        for revision, slot in self._state.slots():
            is_leaving = slot.retiring or revision.phase == DRAINING
            if slot.worker_id:
                holds_nothing = slot.report not in (WorkerReport.STATE_READY, WorkerReport.STATE_STOPPING)
                if (is_leaving and holds_nothing) or (slot.kill_at_s is not None and slot.kill_at_s <= now_s):
                    slot.kill_at_s = None
                    doomed.append(slot.worker_id)
            elif is_leaving:
                revision.slots.remove(slot)
            elif slot.start_at_s <= now_s:
                slot.worker_id = f"w{self._state.new_id()}"
                actions.append(Start(revision, slot))

        actions += [Kill(worker_id) for worker_id in doomed if worker_id not in self._killed]
        self._killed.update(doomed)
        for revision in list(self._state.revisions.values()):
            if revision.phase == DRAINING and not revision.slots:
                del self._state.revisions[revision.id]
        return actions

    def wake_s(self) -> float:
        """When `step` next has something to do, if nothing happens before."""
        times = (slot.kill_at_s if slot.worker_id else slot.start_at_s for _, slot in self._state.slots())
        return min((time_s for time_s in times if time_s is not None), default=inf)

    def _vacate(self, revision: Revision, slot: Slot, how: str, was_killed: bool, now_s: float) -> None:
        had_loaded = slot.ready_since_s is not None
        if slot.ready_since_s is not None and now_s - slot.ready_since_s >= STABLE_S:
            slot.deaths = 0
        if not had_loaded and not (was_killed and slot.problem):
            slot.problem = f"the worker {how} while it loaded the model"
        slot.worker_id, slot.report, slot.ready_since_s, slot.kill_at_s = "", WorkerReport.STATE_STARTING, None, None
        if slot.retiring or revision.phase == DRAINING:
            return
        if not slot.is_proven:
            slot.start_at_s = inf  # the load that wanted it fails
            return
        delay_s = min(FIRST_BACK_OFF_S * 2 ** min(slot.deaths - 1, 16), LONGEST_BACK_OFF_S) if slot.deaths else 0
        slot.deaths += 1
        slot.start_at_s = now_s + delay_s
        cause = how if had_loaded else f"did not load: {slot.problem}"
        logger.error("model instance '%s' %s; replacing it in %g s", slot.place.name, cause, delay_s)
