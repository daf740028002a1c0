"""A revision that workers run: its batcher, and the instances that draw from it."""

import asyncio
import json
from time import monotonic_ns
from typing import Protocol

from trimaran.model.errors import Code, Failure, ServingError, unavailable
from trimaran.model.request import Response
from trimaran.scheduler.alarm import Alarms
from trimaran.scheduler.batching.choose import choose_batcher
from trimaran.scheduler.batching.interface import NEVER, Batch
from trimaran.scheduler.job import Job
from trimaran.scheduler.ordering import InOrder
from trimaran.scheduler.served import FIRST_CALL, Served
from trimaran.scheduler.statistics import Statistics
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.messages import Cancel, Credit, Execute, Executed, Forget, Load, Message
from trimaran.wire.proto import control_pb2


class Worker(Protocol):
    """The scheduler's end of a worker's links."""

    def send_work(self, message: Message) -> None: ...

    def send_aside(self, message: Message) -> None: ...

    def stop(self) -> None: ...

    async def is_ready(self) -> bool: ...


class Instance:
    """A worker that has loaded the pool's revision."""

    def __init__(self, worker: Worker, spec: control_pb2.Instance) -> None:
        self.worker = worker
        self.spec = spec
        self.id = spec.worker_id
        self.retiring = spec.retiring
        self.jobs: dict[int, Job] = {}  # sent and not ended, by call
        self.batch: Batch | None = None  # None while it is free
        self.batch_started_ns = 0


class Pool(Served):
    def __init__(self, revision: control_pb2.Revision, statistics: Statistics, alarms: Alarms) -> None:
        super().__init__(revision, statistics)
        self._alarms = alarms
        self._call_soon = asyncio.get_running_loop().call_soon
        self._batcher = choose_batcher(revision.config, self.settings)
        self._in_order = InOrder(super()._deliver) if revision.config.dynamic_batching.preserve_ordering else None
        self._instances: dict[str, Instance] = {}
        self._free: list[Instance] = []  # the one that ran last is at the end, and goes first: its caches are warm
        self._dispatch_is_due = False
        self._alarm_ns = NEVER
        self._refusal: Failure | None = None  # why new jobs are turned away
        self._is_shrinking = False
        self._stopped = False

    @property
    def stopped(self) -> bool:
        return self._stopped

    @property
    def pending(self) -> int:
        return len(self._batcher)

    async def is_ready(self) -> bool:
        checks = [instance.worker.is_ready() for instance in self._instances.values()]
        return bool(checks) and all(await asyncio.gather(*checks))

    def update(self, revision: control_pb2.Revision) -> None:
        super().update(revision)
        for spec in revision.instances:
            if instance := self._instances.get(spec.worker_id):
                instance.retiring = spec.retiring
        self._is_shrinking = self.draining or any(spec.retiring for spec in revision.instances)
        self._refusal = None
        if revision.failing:
            self._refuse_all(f"model '{revision.model}' is not ready: {revision.unready_reason}")
        self._dispatch_soon()

    def close(self) -> None:
        self._stopped = True
        self._refuse_all(f"model '{self.revision.model}' was unloaded before the request could run")

    # Jobs.

    def _start(self, job: Job) -> None:
        if self._refusal:
            raise self._refusal.error()
        if job.parent is not None:
            self._refuse_deadlock(job)
        self._batcher.add(job, job.arrived_ns)
        if not self._dispatch_is_due:
            self._dispatch_soon()

    def cancel(self, job: Job) -> None:
        assert job.cancelled
        if job.worker_id:
            self._instances[job.worker_id].worker.send_aside(Cancel(job.request.call))
        else:
            self._batcher.remove(job)
            self.fail(job, job.cancelled)
            self._dispatch_soon()

    def credit(self, job: Job, size_bytes: int) -> None:
        if job.worker_id:
            self._instances[job.worker_id].worker.send_aside(Credit(job.request.call, size_bytes))

    def release(self) -> None:
        self.holds -= 1
        if self._is_shrinking:
            self._dispatch_soon()

    # Instances.

    def load_message(self, spec: control_pb2.Instance) -> Load:
        config_json = json.dumps(config_to_dict(self.revision.config))
        return Load(config_json, self.settings, spec.name, spec.kind, spec.device_id, spec.threads, FIRST_CALL)

    def add_instance(self, worker: Worker, spec: control_pb2.Instance) -> Instance:
        instance = self._instances[spec.worker_id] = Instance(worker, spec)
        self._free.append(instance)
        self._dispatch_soon()
        return instance

    def lose_instance(self, instance: Instance) -> None:
        """Its worker is gone. What it was running fails; what is queued waits for the replacement."""
        if self._instances.pop(instance.id, None) is None:
            return
        if instance in self._free:
            self._free.remove(instance)
        failure = Failure(
            Code.UNAVAILABLE,
            f"model instance '{instance.spec.name}' died while it ran the request and is being replaced; "
            "the server's log has the cause",
        )
        jobs = list(instance.jobs.values())
        instance.jobs.clear()
        for job in jobs:  # first for all, because ending one job can cancel another
            job.worker_id, job.owner = "", None
        for job in jobs:
            self.fail(job, failure)
        self._dispatch_soon()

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
        self._dispatch()  # before the responses, so that the worker does not idle while they are passed on

        # Moving the tensors there and back is timed only as a whole.
        transfer_ns = max(0, duration_ns - executed.execute_ns) // 2
        compute = (transfer_ns, executed.execute_ns, transfer_ns)
        self.statistics.count_execution(batch.rows, compute)
        self._end(instance, executed.responses, now_ns, compute)

    def _end(
        self, instance: Instance, responses: list[Response], now_ns: int, compute: tuple[int, int, int] | None
    ) -> None:
        for response in responses:
            if job := instance.jobs.pop(response.call, None):
                job.worker_id = ""
                if job.cancelled or job.responses:
                    instance.worker.send_aside(Forget(response.call))
                self.finish(job, response, now_ns, compute)

    def _deliver(self, job: Job, response: Response) -> None:
        if self._in_order is None:
            Served._deliver(self, job, response)
        else:
            self._in_order.deliver(job, response)

    # Dispatch.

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
            if not instance.retiring and (batch := batcher.take(instance.id, now_ns)):
                self._send(instance, batch, now_ns)
        if (wake_ns := batcher.wake_ns()) < self._alarm_ns:
            self._alarm_ns = wake_ns
            self._alarms.call_at(wake_ns, self._ring)
        if expired:
            self._fail_unqueued(expired)
        if self._is_shrinking:
            self._stop_idle_instances()

    def _send(self, instance: Instance, batch: Batch, now_ns: int) -> None:
        instance.worker.send_work(Execute(batch.requests))
        self._free.remove(instance)
        instance.batch, instance.batch_started_ns = batch, now_ns
        for job in batch.jobs:
            job.worker_id, job.started_ns = instance.id, now_ns
            instance.jobs[job.request.call] = job
        self.statistics.batch_reasons[batch.reason] += 1
        if self._in_order is not None:
            self._in_order.expect(batch.jobs)

    def _stop_idle_instances(self) -> None:
        if self.draining and not self.holds and not self.open_sequences:
            self._stopped = True
        for instance in self._free[:]:
            if (self._stopped or instance.retiring) and not instance.jobs:
                self._free.remove(instance)
                del self._instances[instance.id]
                instance.worker.stop()

    def _refuse_all(self, reason: str) -> None:
        self._refusal = failure = unavailable(reason).failure
        self._fail_unqueued([(job, failure) for job in self._batcher.clear()])

    def _fail_unqueued(self, jobs: list[tuple[Job, Failure]]) -> None:
        for job, _ in jobs:  # first for all, because ending one job can cancel another
            job.owner = None
        for job, failure in jobs:
            self.fail(job, failure)

    def _refuse_deadlock(self, job: Job) -> None:
        """A model's call cannot be served if the calls that wait for it occupy every instance."""
        occupied = set()
        ancestor = job.parent
        while ancestor is not None:
            instance = self._instances.get(ancestor.worker_id)
            if instance and instance.batch and ancestor in instance.batch.jobs:
                occupied.add(instance.id)
            ancestor = ancestor.parent
        if occupied and len(occupied) == len(self._instances):
            raise ServingError(
                Code.INVALID_ARGUMENT,
                f"the call to model '{self.revision.model}' would deadlock: all {len(occupied)} of its instances "
                "are waiting for it; raise the count in its instance_group",
            )
