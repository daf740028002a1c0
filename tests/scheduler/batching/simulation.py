"""Drives a batcher as a pool does, on a fake clock. Times are in milliseconds."""

import heapq
import random
from dataclasses import dataclass
from itertools import count

import msgspec
from google.protobuf import text_format

from trimaran.model.errors import CANCELLED, ServingError
from trimaran.model.request import Request
from trimaran.model.settings import ModelSettings
from trimaran.model.tensor import Tensor
from trimaran.scheduler.batching.choose import choose_batcher
from trimaran.scheduler.batching.interface import NEVER
from trimaran.scheduler.job import Job
from trimaran.wire.proto.model_config_pb2 import ModelConfig

INPUT = 'input { name: "X" data_type: TYPE_INT8 dims: [-1] }'
PADDED = {"inputs": {"X": {"axis": 0}}}


def gpu_cost_ms(rows, length):
    return 8 + 0.25 * rows


def encoder_cost_ms(rows, length):
    """As measured for MiniLM on one core."""
    return 2.7 + 0.135 * rows * length


def poisson(rate_per_s, start_ms, end_ms, seed=0):
    chance = random.Random(seed)
    while (start_ms := start_ms + chance.expovariate(rate_per_s / 1000)) < end_ms:
        yield start_ms


def length_of(job):
    return job.request.inputs[0].shape[1]


@dataclass
class Sent:
    at_ms: float
    jobs: list
    rows: int
    reason: str
    instance: str


@dataclass
class Ending:
    at_ms: float
    how: str  # answered, refused (on arrival), expired or cancelled
    failure: object = None


class Simulation:
    def __init__(self, config="", *, max_rows=8, instances=1, cost_ms=lambda *_: 10, inputs=INPUT, **settings):
        config = text_format.Parse(f"max_batch_size: {max_rows} {inputs} {config}", ModelConfig())
        self.batcher = choose_batcher(config, msgspec.convert(settings, ModelSettings))
        self.cost_ms = cost_ms
        self.now_ns = 0
        self.sent = []
        self.endings = {}
        self.on_answer = lambda job: None
        self._queued = set()
        self._events, self._tiebreaks = [], count()
        self._free = []
        self._wake_ns = NEVER
        for number in range(instances):
            self.add_instance(f"instance {number}")
        self._dispatch()

    def at(self, at_ms, action):
        heapq.heappush(self._events, (max(self.now_ns, round(at_ms * 1e6)), next(self._tiebreaks), action))

    def arrive(self, at_ms, rows=1, length=1, inputs=None, **fields):
        inputs = inputs or [Tensor("X", "INT8", (rows, length), b"")]
        job = Job([Request(inputs, [], rows=rows, **fields)], None, [0], max(self.now_ns, round(at_ms * 1e6)))
        self.at(at_ms, lambda: self._add(job))
        return job

    def arrive_many(self, at_ms, how_many, **fields):
        return [self.arrive(at_ms, **fields) for _ in range(how_many)]

    def cancel(self, job):
        if job in self._queued:
            self.batcher.remove(job)
            self._end(job, "cancelled", CANCELLED)

    def add_instance(self, name):
        self._free.append(name)

    def lose_instance(self, name):
        self._free.remove(name)

    def run(self):
        """Until nothing is left to happen. Events of one instant come before one dispatch."""
        turns_at_this_instant = 0
        while (next_ns := min(self._events[0][0] if self._events else NEVER, self._wake_ns)) < NEVER:
            turns_at_this_instant = turns_at_this_instant + 1 if next_ns <= self.now_ns else 0
            assert turns_at_this_instant < 10, "the batcher spins"
            self.now_ns = max(self.now_ns, next_ns)
            while self._events and self._events[0][0] <= self.now_ns:
                heapq.heappop(self._events)[2]()
            self._dispatch()
        return self

    @property
    def now_ms(self):
        return self.now_ns / 1e6

    @property
    def timeline(self):
        return [(batch.at_ms, batch.rows, batch.reason) for batch in self.sent]

    @property
    def batches(self):
        return [batch.jobs for batch in self.sent]

    def latency_ms(self, job):
        return self.endings[job].at_ms - job.arrived_ns / 1e6

    def share(self, jobs, how):
        return sum(self.endings[job].how == how for job in jobs) / len(jobs)

    def in_time(self, jobs, target_ms):
        return [job for job in jobs if self.endings[job].how == "answered" and self.latency_ms(job) <= target_ms]

    def _add(self, job):
        try:
            self.batcher.add(job, self.now_ns)
            self._queued.add(job)
        except ServingError as error:
            self._end(job, "refused", error.failure)

    def _dispatch(self):
        for job, failure in self.batcher.expire(self.now_ns):
            self._end(job, "expired", failure)
        for instance in self._free[::-1]:
            if batch := self.batcher.take(instance, self.now_ns):
                self._send(instance, batch)
        self._wake_ns = self.batcher.wake_ns()
        assert len(self.batcher) == len(self._queued)

    def _send(self, instance, batch):
        assert batch.rows == sum(request.rows for request in batch.requests)
        assert all(job.request is request for job, request in zip(batch.jobs, batch.requests, strict=True))
        for job in batch.jobs:
            self._queued.remove(job)
        self._free.remove(instance)
        self.sent.append(Sent(self.now_ms, batch.jobs, batch.rows, batch.reason, instance))
        started_ns = self.now_ns

        def finish():
            self.batcher.executed(instance, batch, self.now_ns - started_ns, self.now_ns)
            self._free.append(instance)
            for job in batch.jobs:
                self._end(job, "answered")
                self.on_answer(job)

        self.at(self.now_ms + self.cost_ms(batch.rows, max(map(length_of, batch.jobs))), finish)

    def _end(self, job, how, failure=None):
        assert job not in self.endings, "a request ended twice"
        self._queued.discard(job)
        self.endings[job] = Ending(self.now_ms, how, failure)
