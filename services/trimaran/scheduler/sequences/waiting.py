"""The queue limits of a model with sequences. They cover every waiting request, whether or not it has a slot."""

from collections import OrderedDict

from trimaran.model.errors import unavailable
from trimaran.model.request import Request
from trimaran.model.settings import QueueSettings
from trimaran.scheduler.batching.interface import NEVER
from trimaran.scheduler.batching.queue import DEFAULT_MAX_BYTES, DEFAULT_MAX_REQUESTS
from trimaran.scheduler.job import Job


class WaitingJobs:
    def __init__(self, limits: QueueSettings) -> None:
        self._max_requests = limits.max_requests or DEFAULT_MAX_REQUESTS
        self._max_bytes = limits.max_bytes or DEFAULT_MAX_BYTES
        self._timeout_ns = int((limits.timeout_ms or 0) * 1e6)
        self._timed: OrderedDict[Job, None] = OrderedDict()  # in order of arrival
        self._size_bytes = 0
        self.size = 0

    def check(self, request: Request, has_slot: bool, follows_another: bool) -> None:
        """Neither the backlog nor a sequence that sends ahead can fill the queue and starve the sequences that run."""
        if not self.size:
            return
        if not has_slot:
            quarters, fix = 2, "every slot is taken, so retry later or add instances"
        elif follows_another:
            quarters, fix = 3, "wait for the sequence's earlier responses"
        else:
            quarters, fix = 4, "retry later, or raise the limits under queue in trimaran.yaml"
        max_requests, max_bytes = max(1, self._max_requests * quarters // 4), self._max_bytes * quarters // 4
        if self.size >= max_requests or self._size_bytes + request.size_bytes > max_bytes:
            raise unavailable(f"Exceeds maximum queue size of {max_requests} requests or {max_bytes} bytes; {fix}")

    def enter(self, job: Job) -> None:
        """A job that comes back for another iteration does not time out."""
        self.size += 1
        self._size_bytes += job.request.size_bytes
        if self._timeout_ns and not job.worker_id:
            self._timed[job] = None

    def leave(self, job: Job) -> None:
        self.size -= 1
        self._size_bytes -= job.request.size_bytes
        if self._timed:
            self._timed.pop(job, None)

    def next_timeout_ns(self) -> int:
        return self.next_to_time_out().arrived_ns + self._timeout_ns if self._timed else NEVER

    def next_to_time_out(self) -> Job:
        return next(iter(self._timed))
