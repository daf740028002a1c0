"""Requests that come in one frame are queued, sent and counted together, and each still has a fate of its own."""

import json
import random

import pytest

from tests.scheduler.simulation import Gateway, Simulation
from trimaran.model.errors import CANCELLED, internal
from trimaran.model.request import Response, failed
from trimaran.wire.messages import Cancel

BATCHING = "max_batch_size: 4 dynamic_batching {{ {} }}"


@pytest.fixture
def server(monkeypatch):
    return Simulation(monkeypatch)


@pytest.fixture
def gateway(server):
    return Gateway(server)


def load(server, batching="", **settings):
    return server.load("m", BATCHING.format(batching), settings=json.dumps(settings))[0]


def test_a_frame_is_one_job_and_each_request_is_counted(server, gateway):
    worker = load(server)
    calls = gateway.send(1, [[2], [3]], 4)
    assert len(worker.instance.batch.jobs) == 1
    server.advance(5)
    worker.finish()
    assert list(map(gateway.outcome, calls)) == [1, [2, 3], 4]
    statistics = worker.pool.statistics
    assert (statistics.successes, statistics.rows, statistics.executions) == (3, 4, 1)
    assert statistics.request_ns == statistics.phases.total.sum_ns == 3 * 5_000_000
    assert sum(worker.pool.activity.latency_counts) == worker.instance.work.requests == 3


@pytest.mark.parametrize(
    "batching, batches",
    [("", [[1, 2, 3, 4], [5, 6, 7]]), ("preferred_batch_size: 3", [[1, 2, 3], [4, 5, 6], [7]])],
)
def test_a_group_is_cut_where_a_batch_ends(server, gateway, batching, batches):
    worker = load(server, batching)
    calls = gateway.send(*range(1, 8))
    for batch in batches:
        assert worker.xs == batch
        worker.finish()
    assert list(map(gateway.outcome, calls)) == [*range(1, 8)]


def test_other_shapes_and_priorities_go_apart(server, gateway):
    worker = load(server, "priority_levels: 2 default_priority_level: 2")
    gateway.send(1, 2, [[3, 3]], 4, gateway.request(5, priority=1))
    assert worker.xs == [5, 1, 2, 4]
    worker.finish()
    assert worker.xs == [[3, 3]]


def test_only_those_beyond_a_queue_limit_are_refused(server, gateway):
    worker = load(server, "max_queue_delay_microseconds: 1000 default_queue_policy { max_queue_size: 2 }")
    first, second, third = gateway.send(1, 2, 3)
    assert "Exceeds maximum queue size" in gateway.outcome(third)
    server.advance(1)
    worker.finish()
    assert (gateway.outcome(first), gateway.outcome(second)) == (1, 2)


def test_a_queued_request_is_cancelled_alone(server, gateway):
    worker = load(server)
    gateway.send(0)
    calls = gateway.send(1, 2, 3)
    gateway.send(Cancel(calls[1]))
    worker.finish()
    assert worker.xs == [1, 3]
    worker.finish()
    assert list(map(gateway.outcome, calls)) == [1, CANCELLED.message, 3]


def test_a_running_request_is_cancelled_alone(server, gateway):
    worker = load(server)
    calls = gateway.send(1, 2, 3)
    gateway.send(Cancel(calls[1]))
    assert worker.side_messages == [Cancel(worker.batch[1].call)]
    worker.finish()
    assert list(map(gateway.outcome, calls)) == [1, CANCELLED.message, 3]


def test_answers_may_fail_alone_and_come_in_any_order(server, gateway):
    worker = load(server)
    calls = gateway.send(1, 2, 3)
    first, second, third = (Response(request.call, [*request.inputs]) for request in worker.batch)
    for response in (first, third):
        response.outputs[0].name = "Y"
    worker.finish([third, failed(second.call, internal("no").failure)])
    assert list(map(gateway.outcome, calls)) == [None, "no", 3]
    worker.respond(first)
    assert gateway.outcome(calls[0]) == 1


def test_each_is_replayed_alone(server, gateway):
    worker = load(server, replay=True)
    calls = gateway.send(1, 2)
    worker.die()
    worker = server.add_worker("m")
    for x in (1, 2):
        assert worker.xs == [x]
        worker.finish()
    assert list(map(gateway.outcome, calls)) == [1, 2]


@pytest.mark.parametrize("seed", range(150))
def test_whatever_happens_each_request_ends_once_and_runs_at_most_once(server, gateway, seed):
    chance = random.Random(seed)
    choose, replays = chance.choice, chance.random() < 0.5
    policy = choose(["", "max_queue_size: 9", "default_timeout_microseconds: 4000 timeout_action: DELAY"])
    batching = f"priority_levels: 2 default_priority_level: 2 default_queue_policy {{ {policy} }} " + choose(
        ["", "preferred_batch_size: 3", "max_queue_delay_microseconds: 2000"]
    )
    settings = json.dumps({"replay": replays, "queue": {"timeout_ms": choose([None, 6])}})
    config = choose([BATCHING.format(batching)] * 3 + ["max_batch_size: 4"])
    workers, sent, ran = [], {}, []
    server.on_batch = lambda worker: ran.extend(request.id for request in worker.batch)

    def reload():
        workers.extend(server.load("m", config, *[""] * choose([1, 2]), settings=settings))

    def send():
        xs = [[[len(sent) + index] * choose([1, 1, 1, 2])] * choose([1, 1, 2]) for index in range(choose(range(1, 8)))]
        requests = [gateway.request(x, id=str(x[0][0]), priority=int(chance.random() < 0.1)) for x in xs]
        sent.update(zip(gateway.send(*requests), xs, strict=True))

    def alive():
        return [worker for worker in workers if not worker.is_stopped]

    def finish():
        if busy := [worker for worker in alive() if worker.batch]:
            worker = choose(busy)
            worker.raises("it raised") if chance.random() < 0.05 else worker.finish()

    def cancel():
        if sent:
            gateway.send(Cancel(choose([*sent][-12:])))

    def kill():
        worker = choose([each for each in alive() if not each.pool.draining])
        worker.die() if chance.random() < 0.5 else worker.drop()
        workers.append(server.add_worker("m"))

    def deafen():
        choose(alive()).is_deaf = chance.random() < 0.5

    reload()
    events = {send: 10, finish: 15, cancel: 4, lambda: server.advance(1): 4, deafen: 1, kill: 0.5, reload: 0.3}
    for event in chance.choices([*events], [*events.values()], k=200):
        event()
    for _ in range(700):
        finish(), server.advance(3)

    assert gateway.responses.keys() == sent.keys()
    answered = [call for call, response in gateway.responses.items() if not response.failure]
    assert len(answered) > 10
    for call in answered:
        flat = [value for each in sent[call] for value in each]
        assert gateway.outcome(call) == (flat if len(flat) > 1 else flat[0])
    assert replays or len(ran) == len(set(ran))
    pools = {worker.pool for worker in workers}
    assert not any(pool.holds or pool.pending for pool in pools)
    assert workers[0].pool.statistics.successes == len(answered)
    assert server.router._memory.free_bytes == server.router._memory.limit_bytes
    assert all(worker.is_stopped for worker in workers if worker.pool.draining)
