"""A queue with random arrivals and service times, whose instances an Autoscaler sets. Its clock is made up."""

import heapq
import random
from collections import deque

from trimaran.control.activity import RecentActivity
from trimaran.control.scaling.autoscaler import Autoscaler
from trimaran.wire.proto.control_pb2 import Activity, ActivityReport

MOST_QUEUED = 500


class SimulatedQueue:
    def __init__(self, settings, seed, service_s=0.05, start_s=2, instances=1):
        self.now_s = 0
        self.counts = []  # of instances, after each second
        self.waits_s = []  # the mean in each second
        self._random = random.Random(seed)
        self._service_s, self._start_s = service_s, start_s
        self._autoscaler = Autoscaler(settings, 0)
        self._activity = RecentActivity(lambda _: True, lambda: self.now_s)
        self._free_at_s = [0.0] * instances  # a heap
        self._queue = deque()  # times of arrival
        self._running = []  # (start, end, wait)
        self._growth = None  # (when, count)

    def run(self, load, seconds):
        """`load` is how many instances the arrivals would keep busy. Returns the counts in that time."""
        for _ in range(seconds):
            self._serve_one_second(load)
            self._scale()
            self.counts.append(len(self._free_at_s))
        return self.counts[-seconds:]

    def _serve_one_second(self, load):
        start_s = at_s = self.now_s
        end_s = self.now_s = start_s + 1
        while load and (at_s := at_s + self._random.expovariate(load / self._service_s)) < end_s:
            self._dispatch(at_s, start_s)
            if len(self._queue) < MOST_QUEUED:
                self._queue.append(at_s)
        self._dispatch(end_s, start_s)
        busy_s = sum(min(end, end_s) - max(start, start_s) for start, end, _ in self._running)
        waits_s = [wait for _, end, wait in self._running if end <= end_s]
        self._running = [job for job in self._running if job[1] > end_s]
        self.waits_s.append(sum(waits_s) / max(1, len(waits_s)))
        activity = Activity(successes=len(waits_s), queue_s=sum(waits_s), busy_s=busy_s, queued=len(self._queue))
        self._activity.record(ActivityReport(duration_s=1, revisions=[activity] if busy_s or self._queue else []))

    def _dispatch(self, until_s, since_s):
        while self._queue and self._free_at_s and self._free_at_s[0] < until_s:
            arrived_s = self._queue.popleft()
            began_s = max(arrived_s, self._free_at_s[0], since_s)
            ended_s = began_s + self._service_s * self._random.uniform(0.5, 1.5)
            heapq.heapreplace(self._free_at_s, ended_s)
            self._running.append((began_s, ended_s, began_s - arrived_s))

    def _scale(self):
        instances, now_s = len(self._free_at_s), self.now_s
        if self._growth:
            if now_s >= self._growth[0]:
                self._free_at_s = sorted(self._free_at_s + [now_s] * (self._growth[1] - instances))
                self._growth = None
            return
        stats = self._activity.stats([0], self._autoscaler.span_s(now_s))
        wanted = self._autoscaler.decide(instances, stats, now_s - (self._activity.last_active_s([0]) or 0), now_s)
        if not instances and self._queue:
            wanted = 1
        if wanted > instances:
            self._growth = (now_s + self._start_s, wanted)
        else:
            self._free_at_s = sorted(self._free_at_s)[:wanted]
