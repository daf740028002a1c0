"""Tells control once a second what each revision has done, and under a memory budget what each worker holds."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic_ns
from typing import NoReturn

from trimaran.model.errors import ServingError
from trimaran.scheduler.metrics.activity_counts import Tally
from trimaran.scheduler.pool.pool import Pool
from trimaran.scheduler.revision import Served
from trimaran.scheduler.router import Router
from trimaran.wire.control.client import ControlClient
from trimaran.wire.proto.control_pb2 import Activity, ActivityReport

_INTERVAL_S = 1.0
_LOOKS = 10  # in each interval, for news that cannot wait
_PATIENCE_S = 5

WeighWorkers = Callable[[], Awaitable[dict[str, int]]]


class ActivityReporter:
    def __init__(self, router: Router, weigh_workers: WeighWorkers | None) -> None:
        self._router = router
        self._weigh_workers = weigh_workers
        self._have_workers_changed = False
        self._reported_ns = monotonic_ns()
        self._running_ns: dict[int, int] = {}  # of each revision in the last report: how long its batches had run

    def workers_changed(self) -> None:
        self._have_workers_changed = True

    async def run(self, control: ControlClient, scheduler_id: str) -> NoReturn:
        while True:
            await self._until_due()
            worker_bytes = await self._weigh_workers() if self._weigh_workers else {}
            report = self.take(monotonic_ns())
            report.scheduler_id = scheduler_id
            report.worker_bytes.update(worker_bytes)
            with suppress(ServingError, TimeoutError):  # a control that comes back starts with no history anyway
                await asyncio.wait_for(control.call("ReportActivity", report), _PATIENCE_S)

    async def _until_due(self) -> None:
        """Under a budget, control must not evict a model that it takes for idle, or guess a size that is known."""
        if not self._weigh_workers:
            await asyncio.sleep(_INTERVAL_S)
            return
        for _ in range(_LOOKS):
            await asyncio.sleep(_INTERVAL_S / _LOOKS)
            idle = (served for number, served in self._router.revisions.items() if number not in self._running_ns)
            if self._have_workers_changed or any(map(_is_active, idle)):
                break
        self._have_workers_changed = False

    def take(self, now_ns: int) -> ActivityReport:
        """All that has happened since the last one."""
        report = ActivityReport(duration_s=(now_ns - self._reported_ns) / 1e9)
        earlier_ns, self._running_ns, self._reported_ns = self._running_ns, {}, now_ns
        for served in filter(_is_active, self._router.revisions.values()):
            open_requests = served.holds - served.open_probes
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


def _is_active(served: Served) -> bool:
    return not served.tally.is_empty or served.holds > served.open_probes or served.open_sequences > 0


def _running_ns(served: Served, now_ns: int) -> int:
    """So that a long batch counts as busy while it runs, and not all at once when it ends."""
    instances = served.instances.values() if isinstance(served, Pool) else ()
    return sum(now_ns - instance.batch_started_ns for instance in instances if instance.batch)
