"""Runs each revision's probe, again and again, and tells control how it went."""

import asyncio
import logging
from collections.abc import Iterable
from functools import lru_cache
from math import inf
from random import randrange
from time import monotonic_ns
from typing import NoReturn

import msgspec

from trimaran.model.errors import CANCELLED, Code, ServingError
from trimaran.model.request import Request, Response
from trimaran.model.samples import difference, sample_tensor
from trimaran.model.settings import ModelSettings, Probe
from trimaran.model.tensor import Tensor
from trimaran.scheduler.job import Job
from trimaran.scheduler.pool.pool import Pool
from trimaran.scheduler.revision import ServedRevision
from trimaran.wire.control.client import ControlClient
from trimaran.wire.proto.control_pb2 import ProbeReport, Revision
from trimaran.wire.proto.model_config_pb2 import TYPE_INT64, TYPE_STRING, TYPE_UINT64, ModelConfig
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

_ANSWER_TIMEOUT_S = 30
_TRIES = 3
_RETRY_S = 0.05
_REPORT_RETRY_S = 0.5
_ASLEEP_PHRASE = "is scaled to zero"
_BUSY_PHRASES = ("Exceeds maximum queue size", "Request timeout expired")


class ModelProber:
    def __init__(self, control: ControlClient) -> None:
        self._control = control
        self._watches: dict[ServedRevision, tuple[Probe, asyncio.Task[None]]] = {}
        self._report_is_stale = asyncio.Event()

    def follow(self, revisions: Iterable[ServedRevision]) -> None:
        """Called with each catalog, which may be the first of a new control."""
        wanted = {
            served: probe
            for served in revisions
            if not served.draining and (probe := _probe_in(served.revision.settings_json))
        }
        for served, (probe, task) in list(self._watches.items()):
            if wanted.get(served) != probe:
                task.cancel()
                del self._watches[served]
                served.probe_problem = None
        for served, probe in wanted.items():
            if served not in self._watches:
                self._watches[served] = (probe, spawn(self._watch(served, probe)))
        if self._watches:
            self._report_is_stale.set()

    async def run(self) -> NoReturn:
        while True:
            await self._report_is_stale.wait()
            self._report_is_stale.clear()
            known = {each.revision.id: each.probe_problem for each in self._watches if each.probe_problem is not None}
            try:
                await self._control.call("ReportProbes", ProbeReport(problems=known))
            except ServingError:
                self._report_is_stale.set()
                await asyncio.sleep(_REPORT_RETRY_S)

    async def _watch(self, served: ServedRevision, probe: Probe) -> None:
        while True:
            problem = await run_probe(served, probe)
            if problem is not None and problem != served.probe_problem:
                subject = f"the probe of '{served.revision.model}' version {served.revision.version}"
                if problem and not served.probe_problem:
                    logger.warning("%s fails: %s", subject, problem, extra={"model": served.revision.model})
                elif served.probe_problem and not problem:
                    logger.info("%s passes again", subject, extra={"model": served.revision.model})
                served.probe_problem = problem
                self._report_is_stale.set()
            await asyncio.sleep(_RETRY_S if served.probe_problem is None else probe.every_s)


async def run_probe(served: ServedRevision, probe: Probe) -> str | None:
    """Why the probe fails; empty if it passes or the model sleeps; None if there is no telling now."""
    if isinstance(served, Pool):
        if served.revision.phase == Revision.PHASE_LOADING:  # instances that still load would slow it
            if len(served.instances) < max(1, len(served.revision.instances)):
                return None
        elif not any(instance.takes_work for instance in served.instances.values()):
            return "" if all(spec.retiring for spec in served.revision.instances) else None
    for _ in range(_TRIES):
        attempt = _Attempt(served, probe)
        problem = await attempt.run()
        if not attempt.is_worth_retrying:
            break
    return problem


class _Attempt:
    """One probe request. Its wait in the queue is not held against it, or load alone would turn a model unready."""

    def __init__(self, served: ServedRevision, probe: Probe) -> None:
        self.is_worth_retrying = False  # it was slow, or lost its instance
        self._latency_ms = 0.0
        self._served = served
        self._probe = probe
        self._outputs: dict[str, Tensor] = {}  # of a stream, the first of each name
        self._final: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    async def run(self) -> str | None:
        served = self._served
        job = Job([self._request()], self, [0], monotonic_ns(), is_probe=True)
        timeout_s = max(_ANSWER_TIMEOUT_S, (self._probe.max_latency_ms or 0) / 1000)
        successes = served.statistics.successes
        served.submit(job)
        try:
            await asyncio.wait([self._final], timeout=timeout_s)
            if not self._final.done():
                is_busy = not job.worker_id and (served.statistics.successes > successes or served.open_sequences > 1)
                return None if is_busy else f"it had no answer within {timeout_s:g} s"
        finally:
            job.cancel(CANCELLED)
        if failure := self._final.result().failure:
            if _ASLEEP_PHRASE in failure.message:
                return ""
            if any(phrase in failure.message for phrase in _BUSY_PHRASES):
                return None
            self.is_worth_retrying = failure.code == Code.UNAVAILABLE
            return failure.message or failure.code.name
        return next(filter(None, map(self._difference, self._probe.expect)), "") or self._slowness()

    def deliver(self, job: Job, response: Response) -> None:
        self._outputs = {tensor.name: tensor for tensor in response.outputs or ()} | self._outputs
        if not response.final:
            job.credit(response.credit_bytes)
            return
        if not response.failure:
            self._latency_ms = (monotonic_ns() - job.started_ns) / 1e6
        self._final.set_result(response)

    def _request(self) -> Request:
        signature, config = self._served.signature, self._served.revision.config
        inputs = [sample_tensor(name, sample, signature.inputs[name]) for name, sample in self._probe.inputs.items()]
        request = Request(inputs, [], id="probe")
        if config.HasField("sequence_batching") or config.HasField("ensemble_scheduling"):
            request.sequence_id, request.sequence_start, request.sequence_end = _unlikely_id(config), True, True
        signature.check(request)
        request.revision = self._served.revision.id
        return request

    def _slowness(self) -> str:
        bound_ms = self._probe.max_latency_ms or inf
        self.is_worth_retrying = self._latency_ms > bound_ms
        return (
            f"it took {self._latency_ms:.1f} ms, and max_latency_ms is {bound_ms:g}" if self.is_worth_retrying else ""
        )

    def _difference(self, name: str) -> str:
        if name not in self._outputs:
            return f"its answer lacks the output '{name}'"
        expected = sample_tensor(name, self._probe.expect[name], self._served.signature.outputs[name])
        return difference(self._outputs[name], expected, self._probe.tolerance)


def _unlikely_id(config: ModelConfig) -> int | str:
    """For a sequence of one request, in the type that the model takes."""
    controls = (control for entry in config.sequence_batching.control_input for control in entry.control)
    datatype = next((each.data_type for each in controls if each.kind == each.CONTROL_SEQUENCE_CORRID), TYPE_UINT64)
    if datatype == TYPE_STRING:
        return f"probe-{randrange(2**63)}"
    return randrange(2**62, 2**63) if datatype in (TYPE_UINT64, TYPE_INT64) else randrange(2**30, 2**31)


@lru_cache(maxsize=4096)
def _probe_in(settings_json: str) -> Probe | None:
    return msgspec.json.decode(settings_json, type=ModelSettings).probe
