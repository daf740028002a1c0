"""Where a model's requests spend their time, and in which pool of nodes."""

from collections.abc import Iterable

from msgspec import Struct

from trimaran.scheduler.job import Job
from trimaran.telemetry.distributions import Timings

ComputeTimes = tuple[int, int, int]  # input, infer and output, in nanoseconds


class Phases:
    """Of successes. The requests of one batch share its times, which are therefore counted once for all of them."""

    __slots__ = ("_batch", "_batch_requests", "_compute", "_queue", "_transfer", "total")

    def __init__(self) -> None:
        self.total = Timings()
        self._queue, self._transfer, self._compute = Timings(), Timings(), Timings()
        self._batch: ComputeTimes = (0, 0, 0)
        self._batch_requests = 0  # that have yet to be counted

    def count(self, request_ns: int, queue_ns: int, batch: ComputeTimes, requests: int) -> None:
        self.total.observe(request_ns, requests)
        self._queue.observe(queue_ns, requests)
        if batch is not self._batch:
            self._count_batch()
            self._batch = batch
        self._batch_requests += requests

    def by_name(self) -> dict[str, Timings]:
        self._count_batch()
        return {"queue": self._queue, "transfer": self._transfer, "compute": self._compute}

    def _count_batch(self) -> None:
        input_ns, infer_ns, output_ns = self._batch
        self._transfer.observe(input_ns + output_ns, self._batch_requests)
        self._compute.observe(infer_ns, self._batch_requests)
        self._batch_requests = 0


class PoolWork(Struct, gc=False):
    """What a model's instances in one pool of nodes have taken on."""

    requests: int = 0
    queue_ns: int = 0
    busy_ns: int = 0

    def count_started(self, jobs: Iterable[Job], now_ns: int, sign: int = 1) -> None:
        """While they are not marked as started: a rescheduled job counts only the first time."""
        for job in jobs:
            if not (job.started_ns or job.is_probe):
                requests = sign * len(job.requests)
                self.requests += requests
                self.queue_ns += (now_ns - job.arrived_ns) * requests
