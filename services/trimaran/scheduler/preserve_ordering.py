"""`preserve_ordering`: a response waits for those of the requests before it."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import cached_property

from trimaran.model.errors import Code, Failure
from trimaran.model.request import Response
from trimaran.scheduler.batching.interface import Batch
from trimaran.scheduler.batching.queue import DEFAULT_MAX_BYTES, DEFAULT_MAX_REQUESTS
from trimaran.scheduler.job import Job
from trimaran.scheduler.pool.instance import Instance
from trimaran.scheduler.pool.pool import Pool
from trimaran.scheduler.sequences.pool import SequencePool

_TOO_MANY_HELD = Failure(
    Code.UNAVAILABLE,
    "Exceeds maximum queue size: too many responses wait for an earlier one; retry later, or remove preserve_ordering",
)


class InOrder:
    """Delivers responses in the order in which their jobs were expected, and those of other jobs at once."""

    def __init__(self, deliver: Callable[[Job, Response], None]) -> None:
        self._deliver = deliver
        self._held: OrderedDict[Job, deque[Response]] = OrderedDict()
        self._held_responses = self._held_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._held_responses >= DEFAULT_MAX_REQUESTS or self._held_bytes >= DEFAULT_MAX_BYTES

    def expect(self, job: Job) -> None:
        """A model's call to itself takes no place, since the request that it serves would be ahead of it."""
        if job not in self._held and not any(ancestor in self._held for ancestor in job.ancestors()):
            self._held[job] = deque()

    def deliver(self, job: Job, response: Response) -> None:
        """A job that fails without having run gives up its place, so that refusals and timeouts are prompt."""
        if job in self._held and (job.started_ns or not response.failure):
            self._held[job].append(response)
            self._count(response, 1)
        else:
            self._held.pop(job, None)
            self._deliver(job, response)
        self._deliver_due()

    def forget(self, job: Job) -> None:
        self._held.pop(job, None)
        self._deliver_due()

    def _deliver_due(self) -> None:
        while self._held:
            first, responses = next(iter(self._held.items()))
            if not responses:
                return
            response = responses.popleft()
            self._count(response, -1)
            if response.final:
                del self._held[first]
            self._deliver(first, response)

    def _count(self, response: Response, sign: int) -> None:
        self._held_responses += sign
        self._held_bytes += sign * response.credit_bytes


class _Ordering(Pool):
    """A subclass says when a job takes its place in the order."""

    @cached_property
    def _in_order(self) -> InOrder:
        return InOrder(super()._deliver)

    def groups(self, job: Job) -> list[Job]:
        return job.split_all()

    def submit(self, job: Job) -> None:
        if self._in_order.is_full:
            self.statistics.count_failure(job, _TOO_MANY_HELD, job.arrived_ns)
            job.refuse(_TOO_MANY_HELD)
        else:
            super().submit(job)

    def _deliver(self, job: Job, response: Response) -> None:
        self._in_order.deliver(job, response)

    def _resubmit_job(self, job: Job) -> None:
        self._in_order.forget(job)
        super()._resubmit_job(job)


class OrderedPool(_Ordering):
    """Answers in order of arrival, though a cache hit, or a batch of other shapes, may be ready sooner."""

    def submit(self, job: Job) -> None:
        if not self._in_order.is_full:
            self._in_order.expect(job)
        super().submit(job)


class OrderedSequencePool(_Ordering, SequencePool):
    """Answers in order of execution. By arrival, a sequence in the backlog would hold up those that it waits for."""

    def _send(self, instance: Instance, batch: Batch, now_ns: int) -> None:
        super()._send(instance, batch, now_ns)
        for job in batch.jobs:
            self._in_order.expect(job)
