"""Random traffic, cancellations, deaths, retirements and reloads. Whatever happens, the promises hold."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.scheduler.sequences.stateful import HELD_STATE, IDLE_MS, ITERATIVE, NO_START, Sequences, config
from tests.scheduler.simulation import row
from trimaran.model.request import Response

STRATEGIES = [
    "direct {}",
    "direct { max_queue_delay_microseconds: 3000 minimum_slot_utilization: 0.7 }",
    "oldest { max_candidate_sequences: 4 }",
    "oldest { preferred_batch_size: 2 max_queue_delay_microseconds: 3000 preserve_ordering: true }",
]
LIMITED = 'rate_limiter { resources { name: "memory" count: 1 } }'


@dataclass
class Run:
    """What is known of one sequence, from its START on."""

    sent: list = field(default_factory=list)  # each request is known by a number, which is its X
    ran: list = field(default_factory=list)
    place: tuple | None = None
    state: int = 0


class Scenario:
    def __init__(self, monkeypatch, seed, is_calm):
        self.random = random.Random(seed)
        self.is_calm = is_calm
        self.server = Sequences(monkeypatch, resources=[] if seed % 3 == 0 else None)
        self.server.on_batch = self.check_batch
        self.strategy = self.random.choice(STRATEGIES)
        self.kind = self.random.choice(["", HELD_STATE, ITERATIVE])
        self.rows = self.random.randint(2, 3)
        self.calls, self.runs, self.open_runs = {}, {}, {}
        self.workers, self.streams = [], []
        self.reload()

    def reload(self):
        text = config(self.strategy, self.kind, rows=self.rows)
        settings = "{}" if self.is_calm else self.random.choice(["{}", '{"queue": {"timeout_ms": 4}}'])
        self.serving = self.server.load("model", text, LIMITED, LIMITED, settings=settings)
        self.workers += self.serving

    def send(self, sequence_id=None, end=None):
        sequence_id = sequence_id or self.random.randint(1, 12)
        start = sequence_id not in self.open_runs or (end is None and self.random.random() < 0.05)
        end = self.kind == ITERATIVE or end or self.random.random() < 0.2
        if start:
            self.open_runs[sequence_id] = Run()
        number = len(self.calls) + 1
        self.runs[number] = run = self.open_runs.pop(sequence_id) if end else self.open_runs[sequence_id]
        run.sent.append(number)
        x = (number,) * self.random.choice([2, 2, 2, 3])
        flags = "start" * start + "end" * end
        self.calls[number] = self.server.step(sequence_id, x, flags, settle=self.random.random() < 0.7)

    def check_batch(self, worker):
        rows = [(slot, inputs) for slot, inputs in enumerate(worker.inputs) if inputs["READY"]]
        assert 0 < len(rows) <= len(worker.batch) <= self.rows
        assert len({len(inputs["X"]) for inputs in worker.inputs}) == 1
        assert max(Counter(inputs["ID"] for _, inputs in rows).values()) == 1
        for slot, inputs in rows:
            number = inputs["X"][0]
            run = self.runs[number]
            is_repeat = run.ran[-1:] == [number]
            assert self.kind == ITERATIVE or not is_repeat
            assert inputs["START"] == (number == run.sent[0] and not is_repeat)
            run.ran += [] if is_repeat else [number]
            assert run.ran == run.sent[: len(run.ran)]
            place = (worker, slot if "direct" in self.strategy else None)
            if run.place and run.place != place:
                assert self.kind == HELD_STATE and run.place[0].is_stopped
            run.place = place
            assert inputs.get("IN", run.state) == run.state

    def finish(self):
        if not (busy := [worker for worker in self.workers if worker.batch]):
            return
        worker = self.random.choice(busy)
        responses, rescheduled = [], []
        for request, inputs in zip(worker.batch, worker.inputs, strict=True):
            chance = self.random.random()
            if self.kind == ITERATIVE and chance < 0.6:
                rescheduled.append(request.call)
            elif chance > 0.9:
                self.streams.append((worker, request, inputs))
            else:
                responses.append(self.response(request, inputs))
        worker.finish(responses, rescheduled)

    def response(self, request, inputs):
        number = inputs["X"][0]
        if number and self.kind == HELD_STATE:
            self.runs[number].state = number
        return Response(request.call, [row(name, number) for name in request.outputs or ["Y"]])

    def end_stream(self):
        if self.streams:
            worker, request, inputs = self.streams.pop(self.random.randrange(len(self.streams)))
            if not worker.is_stopped:
                worker.respond(self.response(request, inputs))

    def cancel(self):
        if waiting := [call for call in self.calls.values() if not call.has_ended]:
            self.random.choice(waiting).cancel()

    def replace_worker(self):
        worker = self.serving.pop(self.random.randrange(2))
        if self.random.random() < 0.5:
            worker.die()
        else:
            self.server.retire(worker)
        self.serving.append(self.server.add_worker("model"))
        self.workers.append(self.serving[-1])

    def play(self):
        events = {self.send: 30, self.finish: 30, self.end_stream: 6, lambda: self.server.advance(1): 5}
        if not self.is_calm:
            events |= {self.cancel: 2, self.replace_worker: 1, lambda: self.server.advance(IDLE_MS / 2): 1}
        for event in self.random.choices([*events, self.reload], [*events.values(), 0.4], k=400):
            event()
        for sequence_id in list(self.open_runs):
            self.send(sequence_id, end=True)
        for _ in range(5000):
            self.finish()
            self.end_stream()
            self.server.advance(0.05 if self.is_calm else 20)
            if not self.server.open_sequences and all(call.has_ended for call in self.calls.values()):
                break
        while any(worker.batch for worker in self.workers):
            self.finish()


@pytest.mark.parametrize("is_calm", [True, False], ids=["calm", "stormy"])
@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_once_with_its_own_rows_in_order_on_its_instance(monkeypatch, seed, is_calm):
    scenario = Scenario(monkeypatch, seed, is_calm)
    scenario.play()
    for number, call in scenario.calls.items():
        assert call.has_ended
        if is_calm or not call.responses[-1].failure:
            assert call.result == {"Y": number}
        else:
            assert any(phrase in call.error for phrase in (NO_START, "cancelled", "died", "timeout expired"))
    assert scenario.server.open_sequences == 0
    assert not any(pool.holds or pool.pending for pool in scenario.server.router.revisions.values())
    assert [worker for worker in scenario.workers if not worker.is_stopped] == sorted(
        scenario.serving, key=scenario.workers.index
    )
