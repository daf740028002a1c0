"""A revision whose requests are answered by other models. Each step re-enters its model's ordinary queue."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import monotonic_ns
from types import MappingProxyType

from msgspec.structs import replace

from trimaran.model.errors import CANCELLED, Code, Failure, ServingError, unavailable
from trimaran.model.request import STREAM_WINDOW_BYTES, Response, failed
from trimaran.model.routes import LATEST
from trimaran.model.tensor import Tensor
from trimaran.scheduler.batching.queue import DEFAULT_MAX_BYTES, DEFAULT_MAX_REQUESTS
from trimaran.scheduler.ensemble_walk import OUTPUTS, Plan, Step, Walk
from trimaran.scheduler.job import Job
from trimaran.scheduler.served import Served
from trimaran.scheduler.statistics import Statistics
from trimaran.wire.proto.control_pb2 import Revision
from trimaran.wire.splits import Choice

# How many calls one request may have open on a step that follows a decoupled one, unless the config says.
_DEFAULT_OPEN_CALLS = 256
_KEPT_ROUTES = 256
_TICK_S = 0.001  # the event loop rounds a shorter delay to none

FindModel = Callable[[str, int], Served]


@dataclass(frozen=True)
class _Route:
    plan: Plan
    members: dict[int, Served]  # by step
    unversioned: frozenset[int]  # the steps that name no version


class Ensemble(Served):
    def __init__(
        self,
        revision: Revision,
        statistics: Statistics,
        find_model: FindModel,
        choices: Mapping[str, Choice[Served]] = MappingProxyType({}),
    ) -> None:
        super().__init__(revision, statistics)
        self._find_model = find_model
        self._choices = choices
        self._routes: dict[tuple[str | Served, ...], _Route] = {}  # by wanted outputs, and members if they vary
        self._runs: dict[Job, _Run] = {}
        self._size_bytes = 0
        self._is_closed = False
        self.timeout_ns = int((self.settings.queue.timeout_ms or 0) * 1e6)
        self.open_calls_per_step = revision.config.ensemble_scheduling.max_inflight_requests or _DEFAULT_OPEN_CALLS

    def update(self, revision: Revision) -> None:
        super().update(revision)
        self._routes.clear()  # a step's model may have been reloaded

    def close(self) -> None:
        """An outer ensemble's open request may still call it, and no `update` will say that its steps have changed."""
        self._is_closed = True
        self._routes.clear()

    async def is_ready(self) -> bool:
        if self.probe_problem:
            return False
        try:
            members = set(self._members())
        except ServingError:
            return False
        return all(await asyncio.gather(*(member.is_ready() for member in members)))

    def cancel(self, job: Job) -> None:
        self.end(job, failed(0, job.cancelled or CANCELLED))

    def credit(self, job: Job, size_bytes: int) -> None:
        self._runs[job].credit(size_bytes)

    def end(self, job: Job, response: Response) -> None:
        self._runs.pop(job).close()
        self._size_bytes -= job.request.size_bytes
        now_ns = monotonic_ns()
        compute = (0, now_ns - job.started_ns, 0)
        if not job.is_probe:
            self.statistics.count_execution(job.request.rows, compute)
        self.finish(job, response, now_ns, compute)

    def _start(self, job: Job) -> None:
        limits, size_bytes = self.settings.queue, self._size_bytes + job.request.size_bytes
        if len(self._runs) >= (limits.max_requests or DEFAULT_MAX_REQUESTS) or (
            self._runs and size_bytes > (limits.max_bytes or DEFAULT_MAX_BYTES)
        ):
            raise unavailable(
                f"Exceeds maximum queue size: ensemble '{self.revision.model}' has {len(self._runs)} requests open; "
                "retry later, or raise the limits under queue in trimaran.yaml"
            )
        # A stateful step must see every request of its sequence, whichever outputs are wanted.
        route = self._route(() if job.request.sequence_id else tuple(job.request.outputs), job)
        run = self._runs[job] = _Run(self, job, route)
        self._size_bytes = size_bytes
        job.started_ns = job.arrived_ns
        run.start()

    def _deliver(self, job: Job, response: Response) -> None:
        """As in Triton, outputs that the steps made, and the cache did not, come with the request's sequence fields."""
        if response.outputs is not None and job.started_ns:
            request = job.request
            response.parameters = {
                "sequence_id": request.sequence_id,
                "sequence_start": request.sequence_start,
                "sequence_end": request.sequence_end,
            }
        super()._deliver(job, response)

    def _members(self) -> list[Served]:
        steps = self.revision.config.ensemble_scheduling.step
        try:
            return [self._find_model(step.model_name, step.model_version) for step in steps]
        except ServingError as error:
            raise unavailable(f"in ensemble '{self.revision.model}', {error.message}") from None

    def _route(self, outputs: tuple[str, ...], job: Job) -> _Route:
        if route := self._routes.get(outputs):
            return route
        config, members = self.revision.config, self._members()
        unversioned = {
            at: step.model_name
            for at, step in enumerate(config.ensemble_scheduling.step)
            if step.model_version == LATEST
        }
        split = {at: self._choices[model] for at, model in unversioned.items() if model in self._choices}
        for at, choice in () if job.is_probe else split.items():
            members[at] = choice.pick(job.request.sequence_id)
        key = (*outputs, *members) if split else outputs
        if route := self._routes.get(key):
            return route
        steps = [
            Step(dict(sorted(step.input_map.items())), dict(step.output_map), member.signature.decoupled)
            for step, member in zip(config.ensemble_scheduling.step, members, strict=True)
        ]
        plan = Plan(steps, [spec.name for spec in config.input], outputs or [spec.name for spec in config.output])
        route = _Route(plan, {step: members[step] for step in plan.steps if step != OUTPUTS}, frozenset(unversioned))
        if len(self._routes) >= _KEPT_ROUTES:
            self._routes.clear()
        if not self._is_closed:
            self._routes[key] = route
        return route


class _Run:
    """One request to an ensemble. It is the caller of its steps' jobs, and numbers each by its step."""

    def __init__(self, ensemble: Ensemble, job: Job, route: _Route) -> None:
        self._ensemble = ensemble
        self._job = job
        self._plan = route.plan
        self._members = route.members
        self._unversioned = route.unversioned
        self._walk = Walk(route.plan)
        # By step. A step's responses are used in the order of its calls, so that streams keep their order.
        self._unsent: defaultdict[int, deque[list[Tensor]]] = defaultdict(deque)
        self._open: defaultdict[int, OrderedDict[Job, deque[Response]]] = defaultdict(OrderedDict)
        self._owed_bytes: dict[Job, int] = {}  # credit that is held back from decoupled steps
        self._unread_bytes = 0
        self._is_busy = False
        self._is_closed = False
        self._timeout: asyncio.TimerHandle | None = None
        for member in self._members.values():
            member.holds += 1

    def start(self) -> None:
        if self._ensemble.timeout_ns:
            self._check_timeout()
        self._queue(self._walk.start(self._job.request.inputs))
        self._proceed()

    def deliver(self, job: Job, response: Response) -> None:
        if self._is_closed:
            return
        if response.failure:
            self._fail(response.failure)
        else:
            self._open[job.caller_call][job].append(response)
            self._proceed()

    def credit(self, size_bytes: int) -> None:
        self._unread_bytes -= size_bytes
        self._proceed()

    def close(self) -> None:
        self._is_closed = True
        if self._timeout:
            self._timeout.cancel()
        for job in list(self._job.children or ()):
            job.cancel(CANCELLED)
        self._open.clear()
        self._owed_bytes.clear()
        for member in self._members.values():
            member.release()

    def _check_timeout(self) -> None:
        """The timeout bounds each wait in a step's queue. Time spent running does not count."""
        now_ns = monotonic_ns()
        waited_ns = max((now_ns - job.arrived_ns for job in _queued_for(self._job)), default=0)
        if (left_ns := self._ensemble.timeout_ns - waited_ns) > 0:
            self._timeout = asyncio.get_running_loop().call_later(max(left_ns / 1e9, _TICK_S), self._check_timeout)
        else:
            self._fail(Failure(Code.UNAVAILABLE, "Request timeout expired: it waited too long for a step"))

    def _fail(self, failure: Failure) -> None:
        message = f"in ensemble '{self._ensemble.revision.model}', {failure.message}"
        self._ensemble.end(self._job, failed(0, Failure(failure.code, message)))

    def _queue(self, ready: list[tuple[int, list[Tensor]]]) -> None:
        for step, inputs in ready:
            self._unsent[step].append(inputs)

    def _proceed(self) -> None:
        """Do everything that can be done. A step may answer while it is being called, which must not recurse."""
        if self._is_busy:
            return
        self._is_busy = True
        while not self._is_closed and (self._use_responses() or self._send_next()):
            pass
        self._is_busy = False
        if self._is_closed:
            return
        if any(self._open.values()):
            self._return_credit()
        elif self._ensemble.signature.decoupled:
            self._ensemble.end(self._job, Response(0, None))
        else:
            self._fail(Failure(Code.INTERNAL, "a decoupled step ended without the response that the outputs need"))

    def _use_responses(self) -> bool:
        for step, calls in self._open.items():
            if calls:
                job, responses = next(iter(calls.items()))
                if responses:
                    response = responses.popleft()
                    if response.outputs is not None:
                        self._queue(self._walk.advance(step, response.outputs))
                    if response.final:
                        del calls[job]
                        self._owed_bytes.pop(job, None)
                    else:
                        self._owed_bytes[job] = self._owed_bytes.get(job, 0) + response.credit_bytes
                    return True
        return False

    def _send_next(self) -> bool:
        for step, unsent in self._unsent.items():
            if unsent and len(self._open[step]) < self._ensemble.open_calls_per_step:
                if step == OUTPUTS:
                    self._respond(unsent.popleft())
                else:
                    self._call(step, unsent.popleft())
                return True
        return False

    def _respond(self, outputs: list[Tensor]) -> None:
        if wanted := self._job.request.outputs:
            outputs = [tensor for tensor in outputs if tensor.name in wanted]
        self._ensemble.signature.fit_output_batch_dimension(outputs)
        if self._ensemble.signature.decoupled and (any(self._open.values()) or any(self._unsent.values())):
            response = Response(0, outputs, final=False)
            self._unread_bytes += response.credit_bytes
            self._ensemble.stream(self._job, response)
        else:
            self._ensemble.end(self._job, Response(0, outputs))

    def _call(self, step: int, inputs: list[Tensor]) -> None:
        member = self._members[step]
        request = replace(self._job.request, inputs=inputs, outputs=list(self._plan.steps[step].outputs))
        request.any_version = step in self._unversioned
        try:
            member.signature.fit_batch_dimension(inputs)
            member.signature.check(request)
        except ServingError as error:
            self._fail(error.failure)
            return
        job = Job(request, self, step, monotonic_ns())
        self._job.adopt(job)
        self._open[step][job] = deque()
        member.submit(job)

    def _return_credit(self) -> None:
        """A decoupled step may go on while the client and the steps after it keep up."""
        if self._unread_bytes < STREAM_WINDOW_BYTES:
            for job in list(self._owed_bytes):
                later_steps = self._plan.downstream[job.caller_call]
                if not any(self._unsent.get(step) or self._walk.is_held_up(step) for step in later_steps):
                    job.credit(self._owed_bytes.pop(job, 0))


def _queued_for(job: Job) -> Iterator[Job]:
    """The steps that wait in a queue, at any depth of ensembles. A running model's own calls are not among them."""
    for step in job.children or ():
        if not step.started_ns:
            yield step
        elif isinstance(step.owner, Ensemble):
            yield from _queued_for(step)
