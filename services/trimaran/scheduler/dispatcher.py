"""The way of a batch: from a revision's queue to a free instance, and back."""

import asyncio
from abc import abstractmethod
from dataclasses import dataclass
from time import monotonic_ns

from trimaran.model.errors import Failure
from trimaran.model.request import Response
from trimaran.scheduler.alarm import Alarms
from trimaran.scheduler.batching.choose import choose_batcher
from trimaran.scheduler.batching.interface import NEVER, Batch, Batcher
from trimaran.scheduler.instance import Instance
from trimaran.scheduler.job import Job
from trimaran.scheduler.rate_limiter import RateLimiter
from trimaran.scheduler.served import Served
from trimaran.scheduler.statistics import Statistics
from trimaran.scheduler.watchdog import Watchdog
from trimaran.wire.messages import Cancel, Credit, Execute, Executed, Forget
from trimaran.wire.proto import control_pb2


class Dispatcher(Served):
    """The request path of a `Pool`, which decides what instances there are and what becomes of them."""

    def __init__(
        self, revision: control_pb2.Revision, statistics: Statistics, alarms: Alarms, limiter: RateLimiter | None
    ) -> None:
        super().__init__(revision, statistics)
        self._alarms = alarms
        self._limiter = limiter
        self._call_soon = asyncio.get_running_loop().call_soon
        self._batcher = self._create_batcher()
        self.instances: dict[str, Instance] = {}
        self._free: list[Instance] = []  # the one that ran last is at the end, and goes first: its caches are warm
        self._dispatch_is_due = False
        self._alarm_ns = NEVER
        self._is_shrinking = False
        self.is_asleep = False  # scaled to zero, and no instance is on its way
        timeout_ms = self.settings.execution_timeout_ms
        self._watchdog = Watchdog(timeout_ms, self.instances, alarms) if timeout_ms else None

    def _create_batcher(self) -> Batcher:
        return choose_batcher(self.revision.config, self.settings)

    @abstractmethod
    def _stop_idle_instances(self) -> None:
        """Called after each dispatch while it is shrinking."""

    @abstractmethod
    def _wake_up(self) -> None:
        """Called while it is asleep and jobs wait."""

    @abstractmethod
    def _retry_apart(self, instance: Instance, executed: Executed) -> None:
        """A batch of several has raised. The jobs that this takes from the instance do not get their responses."""

    # Jobs.

    def cancel(self, job: Job) -> None:
        assert job.cancelled
        if job.worker_id:
            self.instances[job.worker_id].worker.send_aside(Cancel(job.request.call))
        else:
            self._batcher.remove(job)
            self.fail(job, job.cancelled)
            self._dispatch_soon()

    def credit(self, job: Job, size_bytes: int) -> None:
        if job.worker_id:
            self.instances[job.worker_id].worker.send_aside(Credit(job.request.call, size_bytes))

    def responded(self, instance: Instance, response: Response) -> None:
        if response.final:
            self._end(instance, [response], monotonic_ns(), None)
        elif job := instance.jobs.get(response.call):
            self.stream(job, response)

    def executed(self, instance: Instance, executed: Executed) -> None:
        now_ns = monotonic_ns()
        batch, instance.batch = instance.batch, None
        assert batch is not None
        duration_ns = now_ns - instance.batch_started_ns
        self._batcher.executed(instance.id, batch, duration_ns, now_ns)
        self._free.append(instance)
        if executed.raised and len(batch.jobs) > 1:
            self._retry_apart(instance, executed)
        if instance.claim is None and (not self._batcher.is_eager or self._batcher or self._is_shrinking):
            self._dispatch()  # before the responses, so that the worker does not idle while they are passed on

        # Moving the tensors there and back is timed only as a whole.
        transfer_ns = max(0, duration_ns - executed.execute_ns) // 2
        compute = (transfer_ns, executed.execute_ns, transfer_ns)
        if self.open_probes < len(batch.jobs) or not all(job.is_probe for job in batch.jobs):
            self.statistics.count_execution(batch.rows, compute)
            self.tally.busy_ns += duration_ns
            instance.work.busy_ns += now_ns - instance.busy_since_ns
        self._end(instance, executed.responses, now_ns, compute)
        if instance.claim and self._limiter:  # after the responses, since a caller that has its answer stops lending
            self._limiter.release(instance.claim)
            self._dispatch()

    def _end(
        self, instance: Instance, responses: list[Response], now_ns: int, compute: tuple[int, int, int] | None
    ) -> None:
        for response in responses:
            if job := instance.jobs.pop(response.call, None):
                job.worker_id = ""
                if job.cancelled or job.responses:
                    instance.worker.send_aside(Forget(response.call))
                self.finish(job, response, now_ns, compute)

    # Dispatch.

    def _send_past_queue(self, job: Job) -> bool:
        """If the batcher would send it on at once anyway. The queue is much of what a lone request costs here."""
        batcher, free = self._batcher, self._free
        if not (free and free[-1].runs_unasked and batcher.is_eager) or batcher or self._limiter is not None:
            return False
        self._send(free[-1], batcher.batch_of_one(job), monotonic_ns())
        return True

    def _dispatch_soon(self) -> None:
        """At the end of this turn of the event loop, so that requests that came together can leave together."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._call_soon(self._dispatch_now_due)

    def _dispatch_now_due(self) -> None:
        self._dispatch_is_due = False
        self._dispatch()

    def _ring(self) -> None:
        if self._alarm_ns <= monotonic_ns():
            self._alarm_ns = NEVER
            self._dispatch()

    def _dispatch(self) -> None:
        now_ns = monotonic_ns()
        batcher = self._batcher
        expired = batcher.expire(now_ns)
        for instance in self._free[::-1]:
            if instance.runs_unasked and (batch := batcher.take(instance.id, now_ns)):
                self._send(instance, batch, now_ns)
        if expired:
            self._fail_unqueued(expired)
        if self._is_shrinking:
            self._stop_idle_instances()
        if self.is_asleep and batcher:
            self._wake_up()
        if self._limiter is not None:
            self._consult(self._limiter)
            self._stand_by(now_ns)
        if (wake_ns := batcher.wake_ns()) < self._alarm_ns:
            self._wake_at(wake_ns)

    def _consult(self, limiter: RateLimiter) -> None:
        """Also for a model that needs nothing: a call to it can change who waits for whom."""
        for instance in self._free:
            if instance.claim and instance.claim.needs and instance.claim.runner.has_work():
                limiter.ask(instance.claim)
        limiter.grant()

    def _start_granted(self, instance: Instance) -> bool:
        now_ns = monotonic_ns()
        expired = self._batcher.expire(now_ns) if self._alarm_ns <= now_ns else []
        if batch := self._batcher.take(instance.id, now_ns):
            self._send(instance, batch, now_ns)
            self._stand_by(now_ns)
        self._wake_at(self._batcher.wake_ns())
        self._fail_unqueued(expired)
        return batch is not None

    def _stand_by(self, now_ns: int) -> None:
        """A batcher knows that an instance is idle by its asking, and asking an empty one needs no resources."""
        if not self._batcher:
            for instance in self._free:
                if instance.takes_work:
                    self._batcher.take(instance.id, now_ns)

    def _wake_at(self, wake_ns: int) -> None:
        if wake_ns < self._alarm_ns:
            self._alarm_ns = wake_ns
            self._alarms.call_at(wake_ns, self._ring)

    def _send(self, instance: Instance, batch: Batch, now_ns: int) -> None:
        if self.signature.decoupled:
            for job in batch.jobs:
                job.request.queued_us = (now_ns - job.arrived_ns) // 1000
        instance.worker.send_work(Execute(batch.requests))
        self._free.remove(instance)
        instance.batch, instance.batch_started_ns, instance.busy_since_ns = batch, now_ns, now_ns
        instance.work.count_sent(batch.jobs, now_ns)
        for job in batch.jobs:
            job.worker_id, job.started_ns = instance.id, now_ns
            instance.jobs[job.request.call] = job
        self.statistics.batch_reasons[batch.reason] += 1
        if self._watchdog is not None:
            self._watchdog.batch_started(now_ns)

    def _fail_unqueued(self, jobs: list[tuple[Job, Failure]]) -> None:
        for job, _ in jobs:  # first for all, because ending one job can cancel another
            job.owner = None
        for job, failure in jobs:
            self.fail(job, failure)


@dataclass(frozen=True)
class Runner:
    """Implements `rate_limiter.Runner`."""

    pool: Dispatcher
    instance: Instance

    def has_work(self) -> bool:
        return self.instance.takes_work and self.pool._batcher.has_work_for(self.instance.id)

    def start(self) -> bool:
        return self.pool._start_granted(self.instance)

    def awaited_models(self) -> set[str]:
        models, seen = set(), {self.instance}
        jobs = list(self.instance.worker.open_calls())
        while jobs:
            job = jobs.pop()
            if not isinstance(job.owner, Dispatcher):
                jobs += job.children or ()  # an ensemble's steps
                continue
            models.add(job.owner.revision.model)
            for instance in job.owner.instances.values():
                if job.worker_id in ("", instance.id) and instance not in seen:
                    seen.add(instance)
                    jobs += instance.worker.open_calls()
        return models
