"""A revision that workers run: its batcher, and the instances that draw from it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns

from trimaran.model.errors import CANCELLED, Code, Failure, ServingError, unavailable
from trimaran.model.request import Response, failed
from trimaran.scheduler.alarm import Alarms
from trimaran.scheduler.arrivals import Arrivals
from trimaran.scheduler.batching.choose import choose_batcher
from trimaran.scheduler.batching.interface import NEVER, Batch, Batcher
from trimaran.scheduler.instance import Instance, Worker
from trimaran.scheduler.job import Job
from trimaran.scheduler.rate_limiter import Claim, RateLimiter
from trimaran.scheduler.served import FIRST_CALL, Served
from trimaran.scheduler.statistics import Statistics
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.messages import Cancel, Credit, Execute, Executed, Forget, Load, Loaded
from trimaran.wire.proto import control_pb2
from trimaran.wire.proto.model_config_pb2 import ModelInstanceGroup


class Pool(Served):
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
        self._refusal: Failure | None = None  # why new jobs are turned away
        self._is_shrinking = False
        self._stopped = False
        self._arrivals: Arrivals | None = None
        self._resubmit: Callable[[Job], None] | None = None  # set once it has been handed over
        self.is_asleep = False  # scaled to zero, and no instance is on its way
        self.wake: Callable[[Pool], None] = lambda _: None  # called while it is asleep and jobs wait
        self._has_slept = False  # and has gained no instance since

    def _create_batcher(self) -> Batcher:
        return choose_batcher(self.revision.config, self.settings)

    @property
    def stopped(self) -> bool:
        return self._stopped

    @property
    def pending(self) -> int:
        return len(self._batcher)

    async def is_ready(self) -> bool:
        if self.probe_problem:
            return False
        if (self._arrivals or self._has_slept) and not self.instances:
            return not self.revision.unready_reason
        checks = [instance.worker.is_ready() for instance in self.instances.values()]
        return bool(checks) and all(await asyncio.gather(*checks))

    def update(self, revision: control_pb2.Revision) -> None:
        super().update(revision)
        for spec in revision.instances:
            if instance := self.instances.get(spec.worker_id):
                instance.spec = spec
                self._configure(instance)
        if self._arrivals:
            self._arrivals.keep_only(spec.worker_id for spec in revision.instances)
        self._is_shrinking = self.draining or any(spec.retiring for spec in revision.instances)
        is_out_of_service = self.draining or revision.phase == revision.PHASE_LOADING or bool(revision.unready_reason)
        self.is_asleep = not is_out_of_service and all(spec.retiring for spec in revision.instances)
        self._has_slept |= self.is_asleep
        self._refusal = None
        if revision.failing:
            self._refuse_all(f"model '{revision.model}' is not ready: {revision.unready_reason}")
        elif {group.passive for group in revision.config.instance_group} == {True}:
            self._refuse_all(f"model '{revision.model}' has only passive instances; add an instance_group that is not")
        self._dispatch_soon()

    def close(self) -> None:
        self._stopped = True
        self._refuse_all(f"model '{self.revision.model}' was unloaded before the request could run")
        self._alarms.cancel(self._ring)

    # With no instance.

    def fail_waiting(self, failure: Failure) -> None:
        """It could not be woken."""
        if not self.instances:
            self._fail_unqueued([(job, failure) for job in self._batcher.clear()])

    def make_way(self, resubmit: Callable[[Job], None]) -> None:
        """It has been replaced. If it was still to wake, what waits for it goes to its successor."""
        if self._has_slept and not self.instances and not self._resubmit:
            self._stopped = True
            self.hand_over(resubmit)

    # Moves between schedulers.

    def expect_workers(self) -> None:
        """It has come from another scheduler. Even if it is draining, it must see what its workers bring."""
        if self.revision.instances:
            self.holds += 1
            self._arrivals = Arrivals((spec.worker_id for spec in self.revision.instances), self._workers_arrived)

    def _workers_arrived(self) -> None:
        self._arrivals = None
        self.release()

    def hand_over(self, resubmit: Callable[[Job], None]) -> None:
        self._resubmit, self._is_shrinking = resubmit, True
        for job in self._surrender():
            self._pass_on(job)
        if self._arrivals:
            self._arrivals.end()
        self._dispatch_soon()

    def _surrender(self) -> list[Job]:
        return self._batcher.clear()

    def _pass_on(self, job: Job) -> None:
        """As if this pool had never accepted it."""
        assert self._resubmit
        if self.cache is not None:
            self.cache.keep(job, failed(0, CANCELLED))
        job.owner, job.request.revision = None, self.revision.id
        self.open_probes -= job.is_probe
        self.release()
        self._resubmit(job)

    def _let_go(self, instance: Instance) -> None:
        self._remove(instance)
        instance.worker.move([])

    # Jobs.

    def _start(self, job: Job) -> None:
        if self._resubmit:
            self._pass_on(job)
            return
        if self._refusal:
            raise self._refusal.error()
        if self.is_asleep and job.is_probe:
            raise unavailable(f"model '{self.revision.model}' is scaled to zero")
        if job.parent is not None:
            self._refuse_deadlock(job)
        self._batcher.add(job, job.arrived_ns)
        if not self._dispatch_is_due:
            self._dispatch_soon()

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

    def release(self) -> None:
        self.holds -= 1
        if self._is_shrinking:
            self._dispatch_soon()

    # Instances.

    def load_message(self, spec: control_pb2.Instance) -> Load:
        config_json = json.dumps(config_to_dict(self.revision.config))
        return Load(config_json, self.settings, spec.name, spec.kind, spec.device_id, spec.threads, FIRST_CALL)

    def add_instance(self, worker: Worker, spec: control_pb2.Instance, loaded: Loaded) -> Instance:
        """Raises ServingError if the instance could never run."""
        instance = Instance(worker, spec)
        if self._limiter is not None:
            if group := self._group(spec):
                self._limiter.check(self.revision.model, group.rate_limiter, spec.device_id)
            instance.claim = Claim(_Runner(self, instance), self.revision.model)
        self.instances[instance.id] = instance
        self._has_slept = self.is_asleep
        self._configure(instance)
        self._free.append(instance)
        self._unpack(instance, loaded)
        if self._arrivals:
            self._arrivals.arrived(instance.id)
        self._dispatch_soon()
        return instance

    def _unpack(self, instance: Instance, loaded: Loaded) -> None:
        """Take what it has brought from its last scheduler."""

    def lose_instance(self, instance: Instance) -> None:
        """Its worker is gone. What it was running fails; what is queued waits for the replacement."""
        if instance.id not in self.instances:
            return
        self._remove(instance)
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
        if instance.claim is None:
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

    def _group(self, spec: control_pb2.Instance) -> ModelInstanceGroup | None:
        """None if a reload adds the group and has yet to switch, or has removed it."""
        groups = self.revision.config.instance_group
        return groups[spec.group] if spec.group < len(groups) else None

    def _configure(self, instance: Instance) -> None:
        """A retiring instance keeps what it needed: its group's number may now be another's."""
        if instance.spec.pool:
            instance.work = self.statistics.pools[instance.spec.pool]
        group = None if instance.spec.retiring else self._group(instance.spec)
        if group and instance.claim and self._limiter:
            self._limiter.configure(instance.claim, group.rate_limiter, instance.spec.device_id)
        self._set_duty(instance, group is not None and not group.passive)

    def _set_duty(self, instance: Instance, takes_new_work: bool) -> None:
        instance.takes_work = takes_new_work
        instance.runs_unasked = takes_new_work and not (instance.claim and instance.claim.needs)

    def _remove(self, instance: Instance) -> None:
        del self.instances[instance.id]
        if instance in self._free:
            self._free.remove(instance)
        if instance.claim and self._limiter:
            self._limiter.remove(instance.claim)
            self._dispatch_soon()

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
            self.wake(self)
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
        instance.worker.send_work(Execute(batch.requests))
        self._free.remove(instance)
        instance.batch, instance.batch_started_ns, instance.busy_since_ns = batch, now_ns, now_ns
        instance.work.count_sent(batch.jobs, now_ns)
        for job in batch.jobs:
            job.worker_id, job.started_ns = instance.id, now_ns
            instance.jobs[job.request.call] = job
        self.statistics.batch_reasons[batch.reason] += 1

    def _stop_idle_instances(self) -> None:
        if self._resubmit and not self._stopped:
            for instance in [each for each in self._free if not each.jobs]:
                self._let_go(instance)
            return
        if self.draining and not self.holds and not self.open_sequences:
            self._stopped = True
        for instance in self._free[:]:
            if self._stopped or instance.spec.retiring:
                self._stop_if_idle(instance)

    def _stop_if_idle(self, instance: Instance) -> None:
        if not instance.jobs:
            self._remove(instance)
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
        occupied = self._occupied_by_callers(job)
        if occupied and all(each.id in occupied for each in self.instances.values() if each.takes_work):
            raise ServingError(
                Code.INVALID_ARGUMENT,
                f"the call to model '{self.revision.model}' would deadlock: all {len(occupied)} of its instances "
                "are waiting for it; raise the count in its instance_group",
            )

    def _occupied_by_callers(self, job: Job) -> set[str]:
        return {
            instance.id
            for ancestor in job.ancestors()
            if (instance := self.instances.get(ancestor.worker_id))
            and instance.batch
            and ancestor in instance.batch.jobs
        }


@dataclass(frozen=True)
class _Runner:
    """Implements `rate_limiter.Runner`."""

    pool: Pool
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
            if not isinstance(job.owner, Pool):
                jobs += job.children or ()  # an ensemble's steps
                continue
            models.add(job.owner.revision.model)
            for instance in job.owner.instances.values():
                if job.worker_id in ("", instance.id) and instance not in seen:
                    seen.add(instance)
                    jobs += instance.worker.open_calls()
        return models
