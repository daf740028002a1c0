"""Triton's default scheduler and its dynamic batcher."""

from collections.abc import Callable, Hashable, Iterable

from trimaran.model.errors import Failure
from trimaran.model.request import Request
from trimaran.scheduler.batching.costs import BatchCosts
from trimaran.scheduler.batching.interface import NEVER, Batch, Batcher, Reason
from trimaran.scheduler.batching.lengths import Lengths
from trimaran.scheduler.batching.queue import RequestQueue
from trimaran.scheduler.job import Job
from trimaran.wire.proto.model_config_pb2 import ModelDynamicBatching

# Requests with equal keys may share a batch. None stands for a model whose requests all may.
BatchKey = Callable[[Request], Hashable] | None


class QueueBatcher(Batcher):
    """Sends requests one at a time, in the queue's order. Batchers that join requests build on it."""

    def __init__(self, queue: RequestQueue, batch_key: BatchKey = None) -> None:
        self._queue = queue
        self._batch_key = batch_key
        self.is_eager = not queue.has_timeouts

    def __len__(self) -> int:
        return self._queue.size

    def add(self, job: Job, now_ns: int) -> None:
        if self._batch_key is not None:
            job.batch_key = self._batch_key(job.request)
        self._queue.add(job)

    def remove(self, job: Job) -> None:
        self._queue.remove(job)

    def clear(self) -> list[Job]:
        return self._queue.clear()

    def expire(self, now_ns: int) -> list[tuple[Job, Failure]]:
        return self._queue.expire(now_ns)

    def take(self, worker_id: str, now_ns: int) -> Batch | None:
        if not self._queue.size:
            return None
        job = self._queue.first()
        return self._batch([job], job.request.rows, "instance_free")

    def wake_ns(self) -> int:
        return self._queue.next_timeout_ns()

    def _batch(self, jobs: list[Job], rows: int, reason: Reason) -> Batch:
        self._queue.remove_all(jobs)
        return Batch(jobs, [job.request for job in jobs], rows, reason)


class DynamicBatcher(QueueBatcher):
    """The first request in the queue goes first, joined by any whose shapes match.

    A batch goes at once when it is full or of a preferred size. Otherwise it waits out the delay, counted from its
    oldest request. A batch of another shape that is ready meanwhile does not wait behind it.
    """

    def __init__(self, queue: RequestQueue, batch_key: BatchKey, max_rows: int, config: ModelDynamicBatching) -> None:
        super().__init__(queue, batch_key)
        self._max_rows = max_rows
        self._preferred_rows = frozenset(config.preferred_batch_size or [max_rows])
        self._least_preferred_rows = min(self._preferred_rows)
        self._most_preferred_rows = max(self._preferred_rows)
        self._delay_ns = config.max_queue_delay_microseconds * 1000
        self._large_keys: dict[Hashable, None] = {}  # shapes that may have reached a preferred size
        self._delay_ends_ns = NEVER
        self.is_eager &= not self._delay_ns

    def add(self, job: Job, now_ns: int) -> None:
        if self._batch_key is not None:  # `QueueBatcher.add` written out, which saves each request a call
            job.batch_key = self._batch_key(job.request)
        self._queue.add(job)
        if self._delay_ns and self._queue.rows_by_key[job.batch_key] >= self._least_preferred_rows:
            self._large_keys[job.batch_key] = None

    def expire(self, now_ns: int) -> list[tuple[Job, Failure]]:
        self._delay_ends_ns = NEVER  # it matters only if a free instance asks
        return self._queue.expire(now_ns)

    def take(self, worker_id: str, now_ns: int) -> Batch | None:
        if not self._queue.size:
            self._large_keys.clear()
            return None
        key = self._queue.first().batch_key
        if not self._delay_ns:
            return self._form(key, otherwise="instance_free")

        delay_ends_ns = self._queue.oldest_arrival_ns(key) + self._delay_ns
        if delay_ends_ns <= now_ns:
            return self._form(key, otherwise="delay")
        for candidate in (key, *self._large_keys):
            if self._queue.rows_by_key.get(candidate, 0) < self._least_preferred_rows:
                self._large_keys.pop(candidate, None)
            elif batch := self._form(candidate, otherwise=None):
                return batch
        self._delay_ends_ns = delay_ends_ns
        return None

    def wake_ns(self) -> int:
        return min(self._delay_ends_ns, self._queue.next_timeout_ns())

    def batch_of_one(self, job: Job) -> Batch:
        rows = job.request.rows
        reason: Reason = "instance_free"
        if rows == self._max_rows:
            reason = "full"
        elif rows in self._preferred_rows or rows > self._most_preferred_rows:
            reason = "preferred"
        return Batch([job], [job.request], rows, reason)

    def _candidates(self, key: Hashable) -> Iterable[Job]:
        return self._queue.matching(key)

    def _form(self, key: Hashable, otherwise: Reason | None) -> Batch | None:
        """A full or preferred batch. Failing that all that fits, if there is a reason to send it."""
        jobs: list[Job] = []
        rows = preferred_jobs = preferred_rows = 0
        is_full = False
        for job in self._candidates(key):
            if rows + job.request.rows > self._max_rows:
                is_full = True
                break
            jobs.append(job)
            rows += job.request.rows
            if rows in self._preferred_rows:
                preferred_jobs, preferred_rows = len(jobs), rows

        if preferred_rows and preferred_rows < rows and otherwise != "delay":
            return self._batch(jobs[:preferred_jobs], preferred_rows, "preferred")
        if is_full or rows == self._max_rows:
            return self._batch(jobs, rows, "full")
        if rows == preferred_rows or rows > self._most_preferred_rows:
            return self._batch(jobs, rows, "preferred")
        if otherwise is None:
            return None
        return self._batch(jobs, rows, "no_matching_shape" if len(jobs) < self._queue.size else otherwise)


class PaddingBatcher(DynamicBatcher):
    """Joins requests whose lengths are similar, where DynamicBatcher wants them equal."""

    def __init__(
        self, queue: RequestQueue, batch_key: BatchKey, max_rows: int, config: ModelDynamicBatching, lengths: Lengths
    ) -> None:
        super().__init__(queue, batch_key, max_rows, config)
        self._lengths = lengths
        self._costs = BatchCosts()
        self.is_eager = False

    def executed(self, worker_id: str, batch: Batch, duration_ns: int, now_ns: int) -> None:
        self._costs.record(self._lengths.padded_size(batch.jobs), duration_ns)

    def _candidates(self, key: Hashable) -> Iterable[Job]:
        return self._lengths.pick(self._queue.matching(key), self._costs.fixed_size)

    def _form(self, key: Hashable, otherwise: Reason | None) -> Batch | None:
        if otherwise is None and self._queue.rows_by_key[key] >= self._most_preferred_rows:
            otherwise = "no_matching_shape"  # what the delay waits for is here, if in more than one length
        return super()._form(key, otherwise)
