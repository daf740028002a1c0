"""What every served revision does with a job, whether workers run it or an ensemble does."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from time import monotonic_ns
from typing import Protocol

import msgspec

from trimaran.model.errors import Failure, ServingError
from trimaran.model.request import Response, failed
from trimaran.model.settings import ModelSettings
from trimaran.model.signature import Signature
from trimaran.scheduler.job import Job
from trimaran.scheduler.statistics import ComputeTimes, Statistics
from trimaran.scheduler.tally import Tally
from trimaran.scheduler.tracing import record
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.messages import CALLS_PER_SCHEDULER
from trimaran.wire.proto.control_pb2 import Revision
from trimaran.wire.room import Room, Share, count_labels

FIRST_CALL = 1 + secrets.randbits(18) * CALLS_PER_SCHEDULER
_calls = count(FIRST_CALL)


class Cache(Protocol):
    """One revision's way into the response cache."""

    def look_up(self, job: Job) -> None:
        """Now or soon, pass the job back to `Served.run` or `Served.answer_from_cache`."""

    def keep(self, job: Job, response: Response) -> None:
        """The job has ended, and this is its final response."""


class Served(ABC):
    def __init__(self, revision: Revision, statistics: Statistics) -> None:
        self.revision = revision
        self.settings = msgspec.json.decode(revision.settings_json, type=ModelSettings)
        self.signature = Signature(config_to_dict(revision.config))
        self.statistics = statistics
        self._target_ns = int((self.settings.latency_target_ms or 0) * 1e6)
        self.tally = Tally()
        self.cache: Cache | None = None
        self.share = Share(Room())  # the router gives it one of the scheduler's room
        self.draining = False
        self.probe_problem: str | None = None  # why its last probe failed; empty if it passed, None if none has run
        # Open jobs, and ensemble requests that may yet send one. A draining revision stops when there are none.
        self.holds = 0
        self.open_probes = 0  # among them

    def update(self, revision: Revision) -> None:
        """Follow the catalog. Of a revision's config, only its instance groups can change."""
        self.revision = revision
        self.draining = revision.phase == Revision.PHASE_DRAINING

    @property
    def stopped(self) -> bool:
        """Whether it can no longer run a new job."""
        return False

    def submit(self, job: Job) -> None:
        """Take a job whose request has passed this revision's signature."""
        job.owner = self
        request = job.request
        request.call = next(_calls)
        if request.id or request.parameters or request.sequence_id:
            count_labels(request)
        is_fair = self.share.take(request.size_bytes)
        self.holds += 1
        if job.is_probe:
            self.open_probes += 1
        if request.trace is not None:
            record(job, self.revision.model, self.revision.version)
        if self.signature.reshapes_inputs:
            self.signature.reshape_inputs(request.inputs)
        try:
            if job.cancelled:
                raise job.cancelled.error()
            if not is_fair and job.parent is None and not job.is_probe:  # work that has been let in may finish
                self.share.refuse(request)
            if self.cache is None or job.is_probe:
                self._start(job)
            else:
                self.cache.look_up(job)
        except ServingError as error:
            self.fail(job, error.failure)

    def renumber(self, job: Job) -> None:
        """Before it runs again, since a worker may remember its number as cancelled."""
        job.request.call = next(_calls)

    def run(self, job: Job) -> None:
        """The cache has no answer for a job that was submitted."""
        job.owner = self
        try:
            self._start(job)
        except ServingError as error:
            self.fail(job, error.failure)

    def answer_from_cache(self, job: Job, response: Response) -> None:
        self.tally.count_success(job, monotonic_ns())
        self.share.give_back(job.request.size_bytes)
        job.owner = None
        job.leave_parent()
        self._deliver(job, response)
        self.release()

    def release(self) -> None:
        self.holds -= 1

    def stream(self, job: Job, response: Response) -> None:
        """Pass on a response that is not the job's last."""
        if not job.is_probe:
            self.statistics.count_response(job, response)
        job.responses += 1
        if not job.cancelled:
            self._deliver(job, response)

    def finish(self, job: Job, response: Response, now_ns: int, compute: ComputeTimes | None = None) -> None:
        if job.cancelled:
            response = failed(response.call, job.cancelled)
        if self.signature.decoupled and not job.is_probe:
            self.statistics.count_response(job, response)
        if job.is_probe:
            self.open_probes -= 1
        elif response.failure is None:
            self.statistics.count_success(job, now_ns, compute)
            self.tally.count_success(job, now_ns)
        else:
            self.statistics.count_failure(job, response.failure, now_ns)
            self.tally.count_failure(job, response.failure)
        if self._target_ns and now_ns - job.arrived_ns > self._target_ns and not job.is_probe:
            self.statistics.missed_targets += 1
        if self.cache is not None:
            self.cache.keep(job, response)
        if job.recorder is not None:
            job.recorder.finished(now_ns, compute)
        self.share.give_back(job.request.size_bytes)
        job.owner = None
        if job.parent is not None:
            job.leave_parent()
        self._deliver(job, response)
        self.release()

    def fail(self, job: Job, failure: Failure) -> None:
        self.finish(job, failed(0, failure), monotonic_ns())

    def _deliver(self, job: Job, response: Response) -> None:
        if self.signature.reshapes_outputs and response.outputs:
            self.signature.reshape_outputs(response.outputs)
        job.caller.deliver(job, response)

    @abstractmethod
    def _start(self, job: Job) -> None:
        """Raises ServingError to refuse the job."""

    @abstractmethod
    def cancel(self, job: Job) -> None: ...

    @abstractmethod
    def credit(self, job: Job, size_bytes: int) -> None: ...

    @abstractmethod
    async def is_ready(self) -> bool: ...

    @property
    def pending(self) -> int:
        """How many jobs wait to be run."""
        return 0

    @property
    def open_sequences(self) -> int:
        return 0

    def close(self) -> None:  # noqa: B027 (optional)
        """The catalog no longer has this revision."""

    def hand_over(self, resubmit: Callable[[Job], None]) -> None:
        """Another scheduler owns it now. It finishes what it runs, and gives other jobs to `resubmit`."""
        self.close()
