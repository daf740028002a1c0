"""Where a model's requests spend their time, and in which pool of nodes."""

from collections.abc import Iterable

from msgspec import Struct

from trimaran.scheduler.job import Job
from trimaran.telemetry.distributions import Timings

ComputeTimes = tuple[int, int, int]  # input, infer and output, in nanoseconds


class Phases:
    """Of successes."""

    def __init__(self) -> None:
        self.total, self.queue, self.transfer, self.compute = Timings(), Timings(), Timings(), Timings()

    def by_name(self) -> dict[str, Timings]:
        return {"queue": self.queue, "transfer": self.transfer, "compute": self.compute}


class NodePoolWork(Struct, gc=False):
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
