"""A revision that another scheduler owns. Its jobs are forwarded, and that scheduler queues and counts them."""

from time import monotonic_ns

from trimaran.model.errors import ServingError
from trimaran.model.options import MetricsOptions
from trimaran.model.request import Response, failed
from trimaran.scheduler.job import Job
from trimaran.scheduler.metrics.statistics import Statistics
from trimaran.scheduler.revision import ServedRevision
from trimaran.scheduler.tracing import record
from trimaran.wire.links.scheduler_links import SchedulerLinks
from trimaran.wire.messages import AskReady, Forwarded
from trimaran.wire.proto.control_pb2 import Revision


class RemoteRevision(ServedRevision):
    def __init__(self, revision: Revision, links: SchedulerLinks) -> None:
        super().__init__(revision, Statistics(revision.config, MetricsOptions()))
        self._links = links
        self._numbers: dict[Job, int] = {}

    def submit(self, job: Job) -> None:
        record(job, self.revision.model, self.revision.version, is_forwarded=True)
        try:
            self._start(job)
        except ServingError as error:
            job.refuse(error.failure)

    def cancel(self, job: Job) -> None:
        assert job.cancelled
        self._links.cancel(self._numbers[job])
        self.respond(job, failed(0, job.cancelled))

    def credit(self, job: Job, size_bytes: int) -> None:
        self._links.credit(self._numbers[job], size_bytes)

    async def is_ready(self) -> bool:
        try:
            return bool(await self._links.ask_one(self._links.owner(self.revision.id), AskReady([self.revision.id])))
        except ServingError:
            return False

    def respond(self, job: Job, response: Response) -> None:
        if response.final:
            del self._numbers[job]
            job.owner = None
            job.leave_parent()
        job.submitter.deliver(job, response)

    def _start(self, job: Job) -> None:
        if job.cancelled:
            raise job.cancelled.error()
        job.request.revision = self.revision.id
        envelope = Forwarded(job.request, _ancestry(job), job.has_lost_worker, job.is_probe)
        self._numbers[job] = self._links.submit(job.request, _ForwardedCall(self, job), envelope)
        job.owner, job.started_ns = self, monotonic_ns()


class _ForwardedCall:
    __slots__ = ("_job", "_remote")

    def __init__(self, remote: RemoteRevision, job: Job) -> None:
        self._remote = remote
        self._job = job

    def respond(self, response: Response) -> None:
        self._remote.respond(self._job, response)


def _ancestry(job: Job) -> tuple[tuple[str, int], ...]:
    """Nearest first. A scheduler that runs one of them can then tell a call that would deadlock."""
    found: list[tuple[str, int]] = list(job.ancestry)
    for ancestor in job.ancestors():
        if ancestor.worker_id:
            found.append((ancestor.worker_id, ancestor.request.call))
        found += ancestor.ancestry
    return tuple(dict.fromkeys(found))
