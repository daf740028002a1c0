"""What one revision has done since the last report to control."""

from bisect import bisect_left

from msgspec import Struct, field

from trimaran.model.errors import Failure
from trimaran.scheduler.job import Job
from trimaran.telemetry.latency import BOUNDS_NS, BUCKETS

_ERROR_CHARACTERS = 500


class ActivityCounts(Struct, gc=False):
    latency_counts: list[int] = field(default_factory=lambda: [0] * BUCKETS)  # of the successes
    queue_ns: int = 0
    busy_ns: int = 0  # of the batches that have ended
    failures: int = 0
    rejections: int = 0
    last_error: str = ""
    is_empty: bool = True

    def count_successes(self, jobs: list[Job], now_ns: int) -> None:
        for job in jobs:
            count = len(job.requests)
            self.latency_counts[bisect_left(BOUNDS_NS, now_ns - job.arrived_ns)] += count
            if job.started_ns:  # an answer from the cache has not queued
                self.queue_ns += (job.started_ns - job.arrived_ns) * count
        self.is_empty = False

    def count_failure(self, job: Job, failure: Failure) -> None:
        self.is_empty = False
        if job.cancelled:
            return
        if job.started_ns:
            self.failures += 1
            self.last_error = failure.message[:_ERROR_CHARACTERS]
        else:
            self.rejections += 1
