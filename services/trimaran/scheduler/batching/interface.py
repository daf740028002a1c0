"""What a pool asks of its batcher."""

from abc import ABC, abstractmethod
from typing import Literal

from msgspec import Struct

from trimaran.model.errors import Failure
from trimaran.model.request import Request
from trimaran.scheduler.job import Job

NEVER = 2**63

# Why a batch went when it did.
Reason = Literal["full", "preferred", "delay", "deadline", "no_matching_shape", "instance_free"]


class Batch(Struct, gc=False):
    jobs: list[Job]
    requests: list[Request]  # what the worker gets
    rows: int
    reason: Reason
    number: int = 0  # in the order of sending
    # These are for a batch that is sent ahead.
    due_ns: int = NEVER  # when the first of its jobs times out, unless it has started
    is_recalled: bool = False
    recall_due_ns: int = NEVER  # by when its worker should have answered that


class Batcher(ABC):
    """The queue of one revision. Times are monotonic nanoseconds."""

    # It gives a free instance whatever is queued, sets no timer and learns nothing. While empty, it need not be asked.
    is_eager = False

    @abstractmethod
    def __len__(self) -> int:
        """How many requests are queued."""

    @abstractmethod
    def add(self, job: Job, now_ns: int) -> None:
        """Raises ServingError to refuse the job."""

    @abstractmethod
    def remove(self, job: Job) -> None:
        """A queued job was cancelled."""

    @abstractmethod
    def clear(self) -> list[Job]:
        """Remove every queued job."""

    @abstractmethod
    def expire(self, now_ns: int) -> list[tuple[Job, Failure]]:
        """Remove the jobs that must fail by now. Called after each change and at `wake_ns`, before any `take`."""

    @abstractmethod
    def take(self, worker_id: str, now_ns: int) -> Batch | None:
        """Remove the batch that this free instance should run now, if there is one."""

    @abstractmethod
    def wake_ns(self) -> int:
        """When `expire` or `take` may next have something, if nothing happens before. NEVER for no such time."""

    def batch_of(self, job: Job) -> Batch | None:
        """What `add` and then `take` would give, if it `is_eager` and empty. None if that is not all of the job."""
        return Batch([job], [job.request], job.rows, "instance_free") if len(job.requests) == 1 else None

    def groups(self, job: Job) -> list[Job]:
        """Splits a group into jobs that `add` can take or refuse whole, in order."""
        return job.split_all()

    def split(self, job: Job, start: int, stop: int) -> Job:
        """`Job.split` for a queued group. The new job is queued too, for the caller to remove."""
        raise NotImplementedError

    # Look-ahead. A batch that is sent ahead counts against the queue's limits until `started` or `put_back`.

    def take_ahead(self, *, is_only_instance: bool) -> Batch | None:
        """Remove the next batch for an instance that is still busy, if no later arrival could make it a better one."""
        return None

    def must_recall(self, batch: Batch, job: Job, *, is_only_instance: bool) -> bool:
        """Whether a job that has just been added could be served out of turn while that batch is ahead."""
        raise NotImplementedError

    def timed_out(self, batch: Batch, now_ns: int) -> list[Job]:
        """Its jobs that the queue would have refused by now. `due_ns` moves on to the next of them."""
        raise NotImplementedError

    def started(self, batch: Batch, sign: int = 1) -> None:
        """A sign of -1 takes that back."""
        raise NotImplementedError

    def put_back(self, batch: Batch) -> None:
        """Its jobs are first in the queue again."""
        raise NotImplementedError

    def has_work_for(self, worker_id: str) -> bool:
        """Whether any queued job could go to this instance, now or after a delay."""
        return len(self) > 0

    def executed(self, worker_id: str, batch: Batch, duration_ns: int, now_ns: int) -> None:  # noqa: B027 (optional)
        """The instance is free again."""
