"""Ensembles over cached, ordered, rate-limited, deadline-driven and stateful models, while things go wrong."""

import json
import random

import pytest

from tests.scheduler.made_up import step
from tests.scheduler.simulation import Simulation

LIMITED = 'rate_limiter { resources { name: "R" count: 1 } }'
CACHED = "response_cache { enable: true }"
ORDERED = "dynamic_batching { preserve_ordering: true max_queue_delay_microseconds: 1000 }"
STATEFUL = "sequence_batching { max_sequence_idle_microseconds: 20000 %s }"
EXPECTED_ERRORS = ("cancelled", "died", "timeout expired", "too busy", "Exceeds maximum queue size", "START flag")


class Scenario:
    def __init__(self, monkeypatch, seed):
        self.chance = random.Random(seed)
        resources = self.chance.choice([None, [], [("R", 2, None)]])
        self.server = Simulation(monkeypatch, resources, cache_options={"local": {"size": "3000"}})
        self.look_ups, self.workers, self.calls = [], [], []
        if self.chance.random() < 0.5:  # as with Redis
            store, get = self.server.router.cache.store, self.server.router.cache.store.get
            store.get = lambda *arguments: self.look_ups.append(lambda: get(*arguments))
        for model in "abs":
            self.load(model)
        second_input = 'input { name: "Z" data_type: TYPE_INT32 dims: -1 }'
        self.workers += self.server.load("join", f"max_batch_size: 4 {second_input}")
        branches = f"{step('a', 'X=X', 'Y=A')} {step('b', 'X=X', 'Y=B')} {step('join', 'X=B Z=A', 'Y=Y')}"
        stateful = f"{step('e', 'X=X', 'Y=E')} {step('s', 'X=E', 'Y=Y')}"
        self.server.load("e", f"max_batch_size: 4 {CACHED} ensemble_scheduling {{ {branches} }}")
        self.server.load("t", f"max_batch_size: 4 ensemble_scheduling {{ {stateful} }}")

    def load(self, model):
        choose = self.chance.choice
        settings = {"queue": {"max_requests": choose([None, 6]), "timeout_ms": choose([None, 8])}}
        if model == "s":
            config = STATEFUL % choose(["direct {}", "oldest { preserve_ordering: true }"])
        else:
            config = f"{choose(['', CACHED])} {choose(['', ORDERED])}"
            settings["latency_target_ms"] = choose([None, 2, 20])
            settings["padding"] = choose([None, {"inputs": {"X": {"axis": 0}}}])
        groups = [choose(["", LIMITED]) for _ in range(choose([1, 2]))]
        self.workers += self.server.load(model, f"max_batch_size: 4 {config}", *groups, settings=json.dumps(settings))

    def send(self):
        choose = self.chance.choice
        model, x, sequence = choose("abest"), [choose(range(5))] * choose([2, 3]), {}
        if model in "st":
            start, end = choose([True, False]), choose([True, False, False])
            sequence = {"sequence_id": choose(range(1, 7)), "sequence_start": start, "sequence_end": end}
        self.calls.append((x, self.server.send(model, tuple(x), settle=choose([True, False]), **sequence)))

    def finish(self):
        if busy := [worker for worker in self.workers if worker.batch]:
            self.chance.choice(busy).finish()

    def look_up(self):
        if self.look_ups:
            self.look_ups.pop(0)()

    def cancel(self):
        if waiting := [call for _, call in self.calls if not call.has_ended]:
            self.chance.choice(waiting).cancel()

    def kill(self):
        model = self.chance.choice("abs")
        current = self.server.revision(model).id
        next(each for each in self.workers if each.pool.revision.id == current and not each.is_stopped).die()
        self.workers.append(self.server.add_worker(model))

    def reload(self):
        self.load(self.chance.choice("abs"))

    def tick(self):
        self.server.advance(1)

    def play(self):
        events = {self.send: 30, self.finish: 20, self.look_up: 30, self.tick: 10, self.cancel: 3}
        events |= {self.kill: 0.5, self.reload: 0.5}
        for event in self.chance.choices([*events], [*events.values()], k=500):
            event()
        for _ in range(1000):
            self.look_up(), self.finish(), self.tick()


@pytest.mark.parametrize("seed", range(30))
def test_every_request_ends_once_with_its_own_answer_and_nothing_is_left(monkeypatch, seed):
    scenario = Scenario(monkeypatch, seed)
    scenario.play()
    for x, call in scenario.calls:
        assert call.has_ended
        if call.responses[-1].failure:
            assert any(phrase in call.error for phrase in EXPECTED_ERRORS), call.error
        else:
            assert call.result == {"Y": x}
    assert sum(not call.responses[-1].failure for _, call in scenario.calls) > 10
    revisions = scenario.server.router.revisions.values()
    assert not any(served.holds or served.pending or served.open_sequences for served in revisions)
    assert all(worker.is_stopped for worker in scenario.workers if worker.pool.draining)
