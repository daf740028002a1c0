"""The life of one model instance: inspect, load, warm up, execute, close."""

import json
import logging
import threading
from pathlib import Path
from time import monotonic_ns

from trimaran.backends.interface import Backend, Instance, InstanceBrokenError, Model
from trimaran.backends.registry import create_backend
from trimaran.cluster.memory import quieten_collector
from trimaran.cuda import context_fault
from trimaran.model.errors import Code, Failure, ServingError
from trimaran.model.options import WorkerSpec
from trimaran.model.request import Request, Response, failed
from trimaran.telemetry.log_formats import serving
from trimaran.telemetry.logs import Logs
from trimaran.wire.blocking_link import BlockingLink
from trimaran.wire.messages import (
    Answer,
    AskMemory,
    AskReady,
    ConfigureLogs,
    Execute,
    Executed,
    Inspected,
    KnownSchedulers,
    Load,
    Loaded,
    LoadFailed,
    Move,
    OpenSequence,
    PinnedMemory,
    Stop,
)
from trimaran.worker.finder import Finder
from trimaran.worker.host import LinkedHost
from trimaran.worker.padding import Padder
from trimaran.worker.sequence_state import StatesInPlace, read_initial_states
from trimaran.worker.time_limit import TimeLimit
from trimaran.worker.warmup import warm_up

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, spec: WorkerSpec, logs: Logs, refusal: str = "") -> None:
        """With a `refusal`, the worker only reports that as the reason why it cannot load."""
        self._spec = spec
        self._logs = logs
        self._host = LinkedHost()
        self._model = Model(spec.model, spec.version, Path(spec.folder), spec.backend_options)
        self._backend: Backend
        # How far loading has come. A scheduler that has restarted is told again.
        self._progress: Inspected | Loaded | LoadFailed | None = LoadFailed(refusal) if refusal else None
        self._is_on_gpu = False
        self._replays = False
        self._time_limit: TimeLimit | None = None
        self._finder = Finder(spec)
        self._carried: list[OpenSequence] = []  # from its last scheduler, and true until it runs another batch

    def serve(self) -> None:
        """Returns when told to stop. The model stays loaded while its scheduler restarts or changes."""
        while True:
            work, side = self._finder.dial()
            self._host.connect(work)
            listener = threading.Thread(target=self._listen, args=(side, work), name="trimaran-side-link", daemon=True)
            listener.start()
            if self._work(work):
                break
            side.shut_down()
            listener.join()
            work.close()
            side.close()
        if isinstance(self._progress, Loaded):
            self._backend.close()

    def _work(self, link: BlockingLink) -> bool:
        """True when told to stop; False when told to move, or the link closes."""
        self._progress = self._progress or self._inspect()
        if isinstance(self._progress, Inspected | LoadFailed):
            link.send(self._progress)
        pinned_bytes = 0
        while message := link.receive():
            if type(message) is Execute:
                self._carried.clear()
                if self._time_limit is None:
                    self._execute(link, message.requests)
                else:
                    with self._time_limit:
                        self._execute(link, message.requests)
            elif type(message) is Load:
                self._host.first_call, self._replays = message.first_call, message.replay
                if not isinstance(self._progress, Loaded | LoadFailed):
                    self._progress = self._load(message)
                if isinstance(self._progress, Loaded):
                    self._progress.sequences = self._carried
                link.send(self._progress)
                self._is_on_gpu = message.kind != "CPU" and isinstance(self._progress, Loaded)
            elif type(message) is Move:
                self._finder.go_to(message.address)
                if message.sequences is not None:
                    self._carried = message.sequences
                return False
            elif type(message) is Stop:
                return True
            if self._is_on_gpu and self._backend.pinned_bytes != pinned_bytes:
                pinned_bytes = self._backend.pinned_bytes
                link.send(PinnedMemory(pinned_bytes))
        return False

    def _inspect(self) -> Inspected | LoadFailed | None:
        try:
            self._backend = create_backend(self._spec.backend, self._model, self._host)
            if not self._spec.config_to_complete:
                return None
            return Inspected(json.dumps(self._backend.complete_config(json.loads(self._spec.config_to_complete))))
        except Exception as error:
            return LoadFailed(_failure(error).message)

    def _load(self, load: Load) -> Loaded | LoadFailed:
        gpu = self._spec.gpu
        instance = Instance(
            name=load.instance_name,
            kind=load.kind,
            device_id=gpu.device_id,
            threads=load.threads,
            precision=load.settings.precision,
            pinned_pool_bytes=gpu.pinned_pool_bytes,
            cuda_pool_bytes=gpu.cuda_pool_bytes,
        )
        config = json.loads(load.config_json)
        try:
            initial_states = read_initial_states(config, self._model.folder)
            self._backend.load(json.loads(load.config_json), instance)
            warm_up(self._backend, self._host, config)
        except Exception as error:
            return LoadFailed(_failure(error).message)
        if load.settings.execution_timeout_ms:
            self._time_limit = TimeLimit(load.settings.execution_timeout_ms / 1000)
        if load.settings.padding:
            self._host.padder = Padder(load.settings.padding)
        self._host.states = StatesInPlace.if_needed(config)
        quieten_collector()
        return Loaded(self._backend.checks_readiness, initial_states)

    def _execute(self, link: BlockingLink, requests: list[Request]) -> None:
        started_ns = monotonic_ns()
        serving.set(requests)
        try:
            if padder := self._host.padder:
                padder.pad(requests)
            elif states := self._host.states:
                states.redeem(requests)
            responses = self._trimmed(self._backend.execute(requests))
            if self._is_on_gpu and any(response.failure for response in responses):  # a model may catch its errors
                _exit_after(context_fault(self._spec.gpu.device_id), link, responses)
            link.send(Executed(responses, monotonic_ns() - started_ns, self._host.take_rescheduled()))
        except Exception as error:
            # The scheduler ignores a second ending for a request that the model had already answered.
            failure = _failure(error)
            responses = self._trimmed([failed(request.call, failure) for request in requests])
            _exit_after(self._lasting_fault(error), link, [] if self._replays and len(requests) > 1 else responses)
            link.send(Executed(responses, monotonic_ns() - started_ns, raised=True))
        serving.set(())

    def _lasting_fault(self, error: Exception) -> Exception | None:
        """After an illegal access or a failed assertion on a GPU, CUDA refuses all further work from the process."""
        if isinstance(error, InstanceBrokenError):
            return error
        return context_fault(self._spec.gpu.device_id) if self._is_on_gpu else None

    def _trimmed(self, responses: list[Response]) -> list[Response]:
        if padder := self._host.padder:
            return list(map(padder.trim, responses))
        return list(map(states.keep, responses)) if (states := self._host.states) else responses

    def _listen(self, link: BlockingLink, work: BlockingLink) -> None:
        try:
            self._hear(link)
        finally:  # also when memory runs out, or the model would wait for replies that nobody reads
            work.shut_down()
            self._host.disconnect()

    def _hear(self, link: BlockingLink) -> None:
        while message := link.receive():
            if type(message) is AskReady:
                # The check is the model's own code, which may block or call another model.
                threading.Thread(target=self._check_readiness, args=(message.call,), daemon=True).start()
            elif type(message) is AskMemory:  # NVML may block too
                threading.Thread(target=self._tell_memory, args=(message.call,), daemon=True).start()
            elif type(message) is ConfigureLogs:
                self._logs.apply(message.changes)
            elif type(message) is KnownSchedulers:
                self._finder.known = message.addresses
            else:
                self._host.hear(message)

    def _tell_memory(self, call: int) -> None:
        from trimaran.worker.memory import own_memory  # noqa: PLC0415 (only a worker in a cluster needs psutil)

        self._host.answer(Answer(call, own_memory()))

    def _check_readiness(self, call: int) -> None:
        try:
            self._host.answer(Answer(call, self._backend.is_ready()))
        except Exception as error:
            self._host.answer(Answer(call, failure=_failure(error)))


def _exit_after(fault: Exception | None, link: BlockingLink, responses: list[Response]) -> None:
    """If there is a fault, answers without saying that the instance is free, so that it gets no more batches."""
    if fault:
        for response in responses:
            link.send(response)
        raise SystemExit(f"this instance cannot go on: {fault}") from None


def _failure(error: Exception) -> Failure:
    if isinstance(error, ServingError):
        return error.failure
    logger.error("the backend raised an exception", exc_info=error)
    return ServingError(Code.INTERNAL, f"{type(error).__name__}: {error}").failure
