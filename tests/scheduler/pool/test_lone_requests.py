"""A request that comes alone skips the queue only where the queue would have done nothing for it."""

import pytest

from tests.scheduler.batching.simulation import PADDED
from tests.scheduler.batching.simulation import Simulation as BatcherSimulation
from tests.scheduler.simulation import Call, Simulation, row
from trimaran.model.request import Request

BATCHING = "max_batch_size: 8 dynamic_batching {}"
TIMEOUT = "{ default_timeout_microseconds: 1000 }"


@pytest.fixture
def server(monkeypatch):
    return Simulation(monkeypatch)


def send_alone(server, x):
    """The turn of the event loop does not end."""
    call = Call(Request([row("X", x)], []), server.now_ns)
    call.job.came_alone = True
    server.router.submit_by_name(call.job, "m", -1)
    return call


@pytest.mark.parametrize("config", ["max_batch_size: 8", BATCHING])
def test_it_reaches_an_idle_instance_before_the_turn_ends(server, config):
    (worker,) = server.load("m", config)
    call = send_alone(server, 1)
    assert worker.xs == [1]
    worker.finish()
    assert call.result == {"Y": 1}
    assert (worker.pool.statistics.successes, worker.pool.statistics.batch_reasons) == (1, {"instance_free": 1})


def test_it_does_not_overtake_one_that_is_queued(server):
    (worker,) = server.load("m", BATCHING)
    server.send("m", 1, settle=False)
    send_alone(server, 2)
    server.settle()
    assert worker.xs == [1, 2]


def test_it_queues_while_the_instance_is_busy(server):
    (worker,) = server.load("m", BATCHING)
    for x in (1, 2, 3):
        send_alone(server, x)
    worker.finish()
    assert worker.xs == [2, 3]


def test_a_passive_instance_does_not_get_it(server):
    active, passive = server.load("m", BATCHING, "", "passive: true")
    send_alone(server, 1)
    server.settle()
    assert (active.xs, passive.xs) == ([1], [])


@pytest.mark.parametrize("batching", [None, "", "preferred_batch_size: [2, 4]", "preferred_batch_size: [8]"])
@pytest.mark.parametrize("rows", range(1, 9))
def test_its_batch_is_the_one_that_the_queue_gives(batching, rows):
    simulation = BatcherSimulation("" if batching is None else f"dynamic_batching {{ {batching} }}")
    assert simulation.batcher.is_eager
    batch = simulation.batcher.batch_of(job := simulation.arrive(0, rows))
    assert (batch.jobs, batch.requests) == ([job], [job.request])
    assert simulation.run().timeline == [(0, batch.rows, batch.reason)]


@pytest.mark.parametrize(
    "batching, settings",
    [
        ("max_queue_delay_microseconds: 1", {}),
        (f"default_queue_policy {TIMEOUT}", {}),
        (f"priority_levels: 2 default_priority_level: 1 priority_queue_policy {{ key: 2 value {TIMEOUT} }}", {}),
        ("", {"queue": {"timeout_ms": 1}}),
        ("", {"latency_target_ms": 50}),
        ("", {"padding": PADDED}),
    ],
)
def test_a_batcher_that_may_hold_or_refuse_it_is_not_skipped(batching, settings):
    assert not BatcherSimulation(f"dynamic_batching {{ {batching} }}", **settings).batcher.is_eager
