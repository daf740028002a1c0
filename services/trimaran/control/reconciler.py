"""Keeps a worker in each slot. It does no I/O: it is given events and the time."""

import logging
from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from trimaran.control.state import CRASH_LOOP_DEATHS, DRAINING, INSPECTING, Instance, Revision, State
from trimaran.wire.proto.control_pb2 import WorkerReport

logger = logging.getLogger(__name__)

FIRST_BACK_OFF_S = 0.25
LONGEST_BACK_OFF_S = 10.0
# A worker that was ready for this long had not been crashing in a loop.
STABLE_S = 10.0


class Start(NamedTuple):
    revision: Revision
    instance: Instance


class Kill(NamedTuple):
    worker_id: str


class Reconciler:
    def __init__(self, state: State, stop_grace_s: float) -> None:
        self._state = state
        self._stop_grace_s = stop_grace_s
        self._killed: set[str] = set()
        self.workers = {
            instance.worker_id: (revision, instance) for revision, instance in state.instances() if instance.worker_id
        }
        self._reported = set(self.workers)
        self._due_s: dict[str, float] = {}  # by model
        self._alarms: list[tuple[float, str]] = []  # a heap; an entry that `_due_s` does not confirm is stale

    def resume(self, now_s: float) -> None:
        """The saved times may be of another host's clock."""
        for _, instance in self._state.instances():
            instance.start_at_s = min(instance.start_at_s, now_s + LONGEST_BACK_OFF_S)
            if instance.kill_at_s is not None:
                instance.kill_at_s = now_s + self._stop_grace_s
            if instance.ready_since_s is not None:
                instance.ready_since_s = min(instance.ready_since_s, now_s)

    def reported(self, reports: Iterable[WorkerReport], now_s: float) -> None:
        """The schedulers' whole view. A worker that it leaves out has not connected to one yet."""
        left_out, self._reported = self._reported, set()
        for report in reports:
            self.heard(report, now_s)
        for worker_id in left_out - self._reported:
            self.heard(WorkerReport(worker_id=worker_id), now_s)

    def heard(self, report: WorkerReport, now_s: float) -> None:
        if found := self.workers.get(report.worker_id):
            self._reported.add(report.worker_id)
            if report.state != found[1].report:
                self._note(*found, report, now_s)

    def exited(self, worker_id: str, how: str, now_s: float) -> None:
        was_killed = worker_id in self._killed
        self._killed.discard(worker_id)
        self._reported.discard(worker_id)
        if worker_id in self._state.dismissed:
            self._state.dismissed.remove(worker_id)
        if found := self.workers.pop(worker_id, None):
            self._note_exit(*found, how, was_killed, now_s)

    def abandon(self, revision: Revision) -> None:
        """It takes no more requests. Instances that did load stop in good order."""
        if revision.phase == INSPECTING:
            for instance in revision.all_instances:
                if self.workers.pop(instance.worker_id, None):
                    self._state.dismissed.append(instance.worker_id)
            revision.all_instances.clear()
        revision.phase, revision.next_needs = DRAINING, None
        self._state.touched.add(revision.model)

    def step(self, now_s: float) -> list[Start | Kill]:
        """Looks at the models that were touched, and touches those whose time has come."""
        while self.wake_s() <= now_s:
            _, model = heappop(self._alarms)
            del self._due_s[model]
            self._state.touched.add(model)
        starts: list[Start] = []
        to_kill = list(self._state.dismissed)
        for model in sorted(self._state.touched):
            for revision in self._state.of(model):
                starts += self._start_workers(revision, now_s)
                to_kill += self._to_kill(revision, now_s)
                if revision.phase == DRAINING and not revision.all_instances:
                    self._state.remove(revision)
            self._set_alarm(model, now_s)
        kills = [Kill(worker_id) for worker_id in to_kill if worker_id not in self._killed]
        self._killed.update(to_kill)
        return [*starts, *kills]

    def wake_s(self) -> float:
        """When `step` next has something to do, if nothing happens before."""
        while self._alarms and self._due_s.get(self._alarms[0][1]) != self._alarms[0][0]:
            heappop(self._alarms)
        return self._alarms[0][0] if self._alarms else inf

    def _note(self, revision: Revision, instance: Instance, report: WorkerReport, now_s: float) -> None:
        instance.report, instance.kill_at_s = report.state, None
        if report.state == WorkerReport.STATE_INSPECTED:
            revision.completed_config_json = report.detail
        elif report.state == WorkerReport.STATE_READY:
            instance.has_been_ready, instance.problem, instance.ready_since_s = True, "", now_s
        elif report.state == WorkerReport.STATE_FAILED:
            instance.problem, instance.is_excused, instance.kill_at_s = report.detail, False, now_s
        elif report.state == WorkerReport.STATE_STOPPING:
            instance.kill_at_s = now_s + self._stop_grace_s
        self._state.touched.add(revision.model)

    def _start_workers(self, revision: Revision, now_s: float) -> list[Start]:
        revision.all_instances[:] = [
            instance for instance in revision.all_instances if instance.worker_id or not _is_leaving(revision, instance)
        ]
        starts = []
        for instance in revision.instances[:1] if revision.phase == INSPECTING else revision.all_instances:
            if not instance.worker_id and instance.start_at_s <= now_s:
                instance.worker_id = f"w{self._state.new_id()}"
                self.workers[instance.worker_id] = revision, instance
                starts.append(Start(revision, instance))
            elif instance.is_ready and _stable_at_s(instance) <= now_s:
                instance.deaths = 0
        return starts

    def _to_kill(self, revision: Revision, now_s: float) -> list[str]:
        to_kill = []
        for instance in revision.all_instances:
            holds_nothing = instance.report not in (WorkerReport.STATE_READY, WorkerReport.STATE_STOPPING)
            is_overdue = instance.kill_at_s is not None and instance.kill_at_s <= now_s
            if is_overdue or (holds_nothing and _is_leaving(revision, instance)):
                instance.kill_at_s = None
                to_kill.append(instance.worker_id)
        return to_kill

    def _set_alarm(self, model: str, now_s: float) -> None:
        times = (_due_s(instance) for revision in self._state.of(model) for instance in revision.all_instances)
        due_s = min((time_s for time_s in times if time_s > now_s), default=inf)
        if due_s == inf:
            self._due_s.pop(model, None)
        elif due_s != self._due_s.get(model):
            self._due_s[model] = due_s
            heappush(self._alarms, (due_s, model))

    def _note_exit(self, revision: Revision, instance: Instance, how: str, was_killed: bool, now_s: float) -> None:
        self._state.touched.add(revision.model)
        worker_id, had_loaded = instance.worker_id, instance.ready_since_s is not None
        if _stable_at_s(instance) <= now_s:
            instance.deaths = 0
        if not had_loaded and not (was_killed and instance.problem):
            instance.is_excused = instance.has_been_ready and not instance.problem
            instance.problem = f"the worker {how} while it loaded the model"
        instance.worker_id, instance.report, instance.ready_since_s, instance.kill_at_s = (
            "",
            WorkerReport.STATE_STARTING,
            None,
            None,
        )
        if _is_leaving(revision, instance):
            return
        if instance.is_proposed and not instance.has_been_ready:
            instance.start_at_s = inf  # the call that wanted it fails
            return
        delay_s = (
            min(FIRST_BACK_OFF_S * 2 ** min(instance.deaths - 1, 16), LONGEST_BACK_OFF_S) if instance.deaths else 0
        )
        instance.deaths += 1
        instance.start_at_s = now_s + delay_s
        if not instance.has_been_ready:
            instance.failed_devices.append(instance.spec.device)
        cause = how if had_loaded else f"did not load: {instance.problem}"
        revision.note_death(worker_id, cause)
        logger.error(
            "model instance '%s' %s; replacing it in %g s",
            instance.spec.name,
            cause,
            delay_s,
            extra={"model": revision.model},
        )
        if instance.deaths == CRASH_LOOP_DEATHS:
            logger.error(
                "'%s' version %d is in a crash loop", revision.model, revision.version, extra={"model": revision.model}
            )


def _is_leaving(revision: Revision, instance: Instance) -> bool:
    return instance.retiring or revision.phase == DRAINING


def _stable_at_s(instance: Instance) -> float:
    return inf if instance.ready_since_s is None else instance.ready_since_s + STABLE_S


def _due_s(instance: Instance) -> float:
    if not instance.worker_id:
        return instance.start_at_s
    if instance.kill_at_s is not None:
        return instance.kill_at_s
    return _stable_at_s(instance) if instance.deaths else inf
