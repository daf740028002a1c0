"""Jobs that were lost with their worker. They wait a moment for control to say how it died."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from trimaran.host.alarms import Alarms
from trimaran.model.errors import Code, Failure
from trimaran.scheduler.job import Job
from trimaran.wire.proto.control_pb2 import Death, Instance

# Control takes milliseconds. It says nothing if it is away, or if only the link has gone.
CAUSE_TIMEOUT_NS = 1_000_000_000

_UNKNOWN_CAUSE = "has exited or is cut off; the server's log has the cause"


class _Loss(NamedTuple):
    instance: Instance
    jobs: list[Job]
    orphans: list[tuple[Job, Failure]]  # they were queued behind those, and so must end after them
    until_ns: int


class LostJobs:
    def __init__(self, alarms: Alarms, fail: Callable[[list[tuple[Job, Failure]]], None]) -> None:
        self._alarms = alarms
        self._fail = fail
        self._losses: list[_Loss] = []  # oldest first

    def add(self, instance: Instance, jobs: list[Job], orphans: list[tuple[Job, Failure]], now_ns: int) -> None:
        self._losses.append(_Loss(instance, jobs, orphans, now_ns + CAUSE_TIMEOUT_NS))
        self._set_alarm()

    def explain(self, deaths: Iterable[Death]) -> None:
        for death in deaths if self._losses else ():
            while loss := next((each for each in self._losses if each.instance.worker_id == death.worker_id), None):
                self._end(loss, death.cause)

    def give_up(self) -> None:
        while self._losses:
            self._give_up_oldest()

    def _give_up_oldest(self) -> None:
        self._end(self._losses[0], _UNKNOWN_CAUSE)

    def _end(self, loss: _Loss, cause: str) -> None:
        self._losses[:] = [each for each in self._losses if each is not loss]
        self._set_alarm()
        self._fail([(job, _failure(job, loss.instance.name, cause)) for job in loss.jobs] + loss.orphans)

    def _set_alarm(self) -> None:
        if self._losses:
            self._alarms.call_at(self._losses[0].until_ns, self._give_up_oldest)
        else:
            self._alarms.cancel(self._give_up_oldest)


def _failure(job: Job, instance: str, cause: str) -> Failure:
    if job.has_lost_worker:  # not UNAVAILABLE, which would invite the client to kill a third
        return Failure(
            Code.INTERNAL,
            f"two workers died while they ran this request, so it may be what kills them and is not run again; "
            f"the second, of model instance '{instance}', {cause}",
        )
    return Failure(
        Code.UNAVAILABLE,
        f"model instance '{instance}' died while it ran the request and is being replaced: its worker {cause}",
    )
