"""Tells control once a second what each revision has done, and under a memory budget what each worker holds."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic_ns
from typing import NoReturn

from trimaran.model.errors import ServingError
from trimaran.scheduler.pool import Pool
from trimaran.scheduler.router import Router
from trimaran.scheduler.served import Served
from trimaran.scheduler.tally import Tally
from trimaran.wire.control_client import ControlClient
from trimaran.wire.proto.control_pb2 import Activity, ActivityReport

_INTERVAL_S = 1.0
_SHORTEST_INTERVAL_S = 0.05
_PATIENCE_S = 5

WeighWorkers = Callable[[], Awaitable[dict[str, int]]]


class ActivityReporter:
    def __init__(self, router: Router, weigh_workers: WeighWorkers | None) -> None:
        self._router = router
        self._weigh_workers = weigh_workers
        self._is_due = asyncio.Event()
        self._reported_ns = monotonic_ns()
        self._running_ns: dict[int, int] = {}  # by revision: how long its open batches had run at the last report

    def workers_changed(self) -> None:
        """Control admits no further model of unknown size until it has heard what the last one holds."""
        if self._weigh_workers:
            self._is_due.set()

    async def run(self, control: ControlClient, scheduler_id: str) -> NoReturn:
        while True:
            await asyncio.sleep(_SHORTEST_INTERVAL_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), _INTERVAL_S - _SHORTEST_INTERVAL_S)
            self._is_due.clear()
            worker_bytes = await self._weigh_workers() if self._weigh_workers else {}
            report = self.take(monotonic_ns())
            report.scheduler_id = scheduler_id
            report.worker_bytes.update(worker_bytes)
            with suppress(ServingError, TimeoutError):  # a control that comes back starts with no history anyway
                await asyncio.wait_for(control.call("ReportActivity", report), _PATIENCE_S)

    def take(self, now_ns: int) -> ActivityReport:
        """All that has happened since the last one."""
        report = ActivityReport(duration_s=(now_ns - self._reported_ns) / 1e9)
        earlier_ns, self._running_ns, self._reported_ns = self._running_ns, {}, now_ns
        for served in self._router.revisions.values():
            open_requests = served.holds - served.open_probes
            if served.tally.is_empty and not open_requests and not served.open_sequences:
                continue
            tally, served.tally, revision = served.tally, Tally(), served.revision.id
            running_ns = self._running_ns[revision] = _running_ns(served, now_ns)
            counts = tally.latency_counts
            while counts and not counts[-1]:
                counts.pop()
            report.revisions.append(
                Activity(
                    revision=revision,
                    successes=sum(counts),
                    failures=tally.failures,
                    rejections=tally.rejections,
                    queue_s=tally.queue_ns / 1e9,
                    busy_s=max(0, tally.busy_ns + running_ns - earlier_ns.get(revision, 0)) / 1e9,
                    latency_counts=counts,
                    queued=min(served.pending, open_requests),
                    open_requests=open_requests,
                    open_sequences=served.open_sequences,
                    last_error=tally.last_error,
                )
            )
        return report


def _running_ns(served: Served, now_ns: int) -> int:
    """So that a long batch counts as busy while it runs, and not all at once when it ends."""
    instances = served.instances.values() if isinstance(served, Pool) else ()
    return sum(now_ns - instance.batch_started_ns for instance in instances if instance.batch)
