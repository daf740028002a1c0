"""Triton's default scheduler and its dynamic batcher."""

from collections.abc import Callable, Hashable, Iterable
from itertools import groupby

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


class _InOrderKey:
    """The key of a request that could overtake another of its sequence. It goes alone, once it is first."""


class QueueBatcher(Batcher):
    """Sends requests one at a time, in the queue's order. Batchers that join requests build on it."""

    _picks_by_length = False

    def __init__(self, queue: RequestQueue, batch_key: BatchKey = None) -> None:
        self._queue = queue
        self._batch_key = batch_key
        self.is_eager = not queue.has_timeouts

    def __len__(self) -> int:
        return self._queue.size

    def add(self, job: Job, now_ns: int) -> None:
        if self._batch_key is not None:
            job.batch_key = self._batch_key(job.request)
            queued_keys = self._queue.keys_by_sequence.get(job.request.sequence_id)
            if queued_keys and (self._picks_by_length or queued_keys.keys() != {job.batch_key}):
                job.batch_key = _InOrderKey()
        self._queue.add(job)

    def remove(self, job: Job) -> None:
        self._queue.remove(job)

    def clear(self) -> list[Job]:
        return self._queue.clear()

    def expire(self, now_ns: int) -> list[tuple[Job, Failure]]:
        return self._queue.expire(now_ns)

    def take(self, worker_id: str, now_ns: int) -> Batch | None:
        return self._full_batch() if self._queue.size else None

    def wake_ns(self) -> int:
        return self._queue.next_timeout_ns()

    def split(self, job: Job, start: int, stop: int) -> Job:
        return self._queue.split(job, start, stop)

    def take_ahead(self, *, is_only_instance: bool) -> Batch | None:
        """Where priorities mix, another instance could start a lower one while a higher one waits ahead.

        So it could start a later request of a sequence.
        """
        queue = self._queue
        if not (queue.size and queue.first().may_go_ahead) or queue.keys_by_sequence:
            return None
        if len(ranks := queue.ranks) > 1 and not is_only_instance:
            return None
        if any(is_delayed for _, is_delayed in ranks) or not (batch := self._full_batch()):
            return None
        queue.count_ahead(batch.jobs, 1)
        if queue.has_timeouts:
            batch.due_ns = min([due_ns for job in batch.jobs for due_ns, _ in queue.timeouts_of(job)], default=NEVER)
        return batch

    def must_recall(self, batch: Batch, job: Job, *, is_only_instance: bool) -> bool:
        level, last_level = self._queue.level(job.request), self._queue.level(batch.requests[-1])
        return level < last_level or (level > last_level and not is_only_instance)

    def timed_out(self, batch: Batch, now_ns: int) -> list[Job]:
        dues_ns = {
            job: min((due_ns for due_ns, delays in self._queue.timeouts_of(job) if not delays), default=NEVER)
            for job in batch.jobs
        }
        batch.due_ns = min((due_ns for due_ns in dues_ns.values() if due_ns > now_ns), default=NEVER)
        return [job for job, due_ns in dues_ns.items() if due_ns <= now_ns]

    def started(self, batch: Batch, sign: int = 1) -> None:
        self._queue.count_ahead(batch.jobs, -sign)

    def put_back(self, batch: Batch) -> None:
        self._queue.count_ahead(batch.jobs, -1)
        self._queue.put_back(batch.jobs)

    def _full_batch(self) -> Batch | None:
        """The queue's next batch, if there is no room in it for a later arrival."""
        job = self._queue.first()
        return self._batch([job], job.rows, "instance_free")

    def _batch(self, jobs: list[Job], rows: int, reason: Reason) -> Batch:
        self._queue.remove_all(jobs)
        return Batch(jobs, [request for job in jobs for request in job.requests], rows, reason)


class DynamicBatcher(QueueBatcher):
    """The first request in the queue goes first, joined by any whose shapes match.

    A batch goes at once when it is full or of a preferred size. Otherwise it waits out the delay, counted from its
    oldest request. A batch of another shape that is ready meanwhile does not wait behind it.
    """

    def __init__(self, queue: RequestQueue, batch_key: BatchKey, max_rows: int, config: ModelDynamicBatching) -> None:
        super().__init__(queue, batch_key)
        self._max_rows = max_rows
        self._preferred_rows = frozenset(config.preferred_batch_size or [max_rows])
        self._min_preferred_rows = min(self._preferred_rows)
        self._max_preferred_rows = max(self._preferred_rows)
        self._delay_ns = config.max_queue_delay_microseconds * 1000
        self._large_keys: dict[Hashable, None] = {}  # shapes that may have reached a preferred size
        self._delay_ends_ns = NEVER
        self.is_eager &= not self._delay_ns

    def add(self, job: Job, now_ns: int) -> None:
        super().add(job, now_ns)
        if self._delay_ns and self._queue.rows_by_key[job.batch_key] >= self._min_preferred_rows:
            self._mark_large(job.batch_key)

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
            if self._queue.rows_by_key.get(candidate, 0) < self._min_preferred_rows:
                self._large_keys.pop(candidate, None)
            elif batch := self._form(candidate, otherwise=None):
                return batch
        self._delay_ends_ns = delay_ends_ns
        return None

    def wake_ns(self) -> int:
        return min(self._delay_ends_ns, self._queue.next_timeout_ns())

    def batch_of(self, job: Job) -> Batch | None:
        rows = job.rows
        reason: Reason = "instance_free"
        if rows == self._max_rows:
            reason = "full"
        elif rows in self._preferred_rows or rows > self._max_preferred_rows:
            reason = "preferred"
        is_whole = len(job.requests) == 1 or rows <= self._min_preferred_rows
        return Batch([job], job.requests[:], rows, reason) if is_whole else None

    def groups(self, job: Job) -> list[Job]:
        if self._queue.exceeded_limit(job):
            return job.split_all()
        if self._batch_key is None:
            return [job]
        *sizes, _ = [len(list(run)) for _, run in groupby(job.requests, self._batch_key)]
        return [*(job.split(0, size) for size in sizes), job]

    def put_back(self, batch: Batch) -> None:
        super().put_back(batch)
        if self._delay_ns:
            self._mark_large(batch.jobs[0].batch_key)

    def _mark_large(self, key: Hashable) -> None:
        if type(key) is not _InOrderKey:
            self._large_keys[key] = None

    def _full_batch(self) -> Batch | None:
        key = self._queue.first().batch_key
        return self._form(key, otherwise=None) if self._queue.rows_by_key[key] >= self._max_rows else None

    def _candidates(self, key: Hashable) -> Iterable[Job]:
        return self._queue.matching(key)

    def _form(self, key: Hashable, otherwise: Reason | None) -> Batch | None:
        """A full or preferred batch. Failing that all that fits, if there is a reason to send it."""
        jobs: list[Job] = []
        rows = requests = preferred_requests = preferred_rows = 0
        is_full = False
        for job in self._candidates(key):
            jobs.append(job)
            if rows + job.rows < self._min_preferred_rows:
                rows, requests = rows + job.rows, requests + len(job.requests)
                continue
            for request in job.requests:
                if is_full := rows + request.rows > self._max_rows:
                    break
                rows, requests = rows + request.rows, requests + 1
                if rows in self._preferred_rows:
                    preferred_requests, preferred_rows = requests, rows
            if is_full:
                break

        reason: Reason | None
        if preferred_rows and preferred_rows < rows and otherwise != "delay":
            requests, rows, reason = preferred_requests, preferred_rows, "preferred"
        elif is_full or rows == self._max_rows:
            reason = "full"
        elif rows == preferred_rows or rows > self._max_preferred_rows:
            reason = "preferred"
        else:
            reason = otherwise and ("no_matching_shape" if requests < self._queue.size else otherwise)
        return self._batch(self._first_requests(jobs, requests), rows, reason) if reason else None

    def _first_requests(self, jobs: list[Job], count: int) -> list[Job]:
        """The last of them may be split off a group."""
        for index, job in enumerate(jobs):
            if count < len(job.requests):
                return [*jobs[:index], self._queue.split(job, 0, count)] if count else jobs[:index]
            count -= len(job.requests)
        return jobs


class PaddingBatcher(DynamicBatcher):
    """Joins requests whose lengths are similar, where DynamicBatcher wants them equal."""

    def __init__(
        self, queue: RequestQueue, batch_key: BatchKey, max_rows: int, config: ModelDynamicBatching, lengths: Lengths
    ) -> None:
        super().__init__(queue, batch_key, max_rows, config)
        self._lengths = lengths
        self._costs = BatchCosts()
        self.is_eager, self._picks_by_length = False, True

    def executed(self, worker_id: str, batch: Batch, duration_ns: int, now_ns: int) -> None:
        self._costs.record(self._lengths.padded_size(batch.jobs), duration_ns)

    def groups(self, job: Job) -> list[Job]:
        return job.split_all()

    def take_ahead(self, *, is_only_instance: bool) -> Batch | None:
        """Only once there is as much to choose from as `Lengths.pick` looks at."""
        is_deep = self._queue.size and self._queue.rows_by_key[self._queue.first().batch_key] >= self._lengths.seen_rows
        return super().take_ahead(is_only_instance=is_only_instance) if is_deep else None

    def _candidates(self, key: Hashable) -> Iterable[Job]:
        return self._lengths.pick(self._queue.matching(key), self._costs.fixed_size)

    def _form(self, key: Hashable, otherwise: Reason | None) -> Batch | None:
        if otherwise is None and self._queue.rows_by_key[key] >= self._max_preferred_rows:
            otherwise = "no_matching_shape"  # what the delay waits for is here, if in more than one length
        return super()._form(key, otherwise)
