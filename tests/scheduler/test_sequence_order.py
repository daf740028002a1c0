"""Requests of one sequence never overtake each other: not in a dynamic batcher, and not in an ensemble."""

import json

import pytest

from tests.scheduler.made_up import step
from tests.scheduler.simulation import Simulation

LENGTHS = [4, 4, 3, 4, 3, 4, 2]
STATEFUL = "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 5000000 }"
BATCHING = "max_batch_size: 8 dynamic_batching {{ {} }}"


@pytest.fixture
def server(monkeypatch):
    return Simulation(monkeypatch)


def send_chunks(server, model, lengths=LENGTHS):
    chunks = enumerate(lengths, 1)
    calls = [server.send(model, (x,) * n, sequence_id=9, sequence_start=x == 1, settle=False) for x, n in chunks]
    server.settle()
    return calls


def run(server, worker):
    order = []
    for _ in range(20):
        server.advance(2)
        while worker.batch:
            order += [xs[0] for xs in worker.xs]
            worker.finish()
    return order


@pytest.mark.parametrize(
    "batching, settings",
    [
        ("", {}),
        ("max_queue_delay_microseconds: 1000 preferred_batch_size: 1", {}),
        ("max_queue_delay_microseconds: 1000", {"padding": {"inputs": {"X": {"axis": 0}}}}),
        ("", {"latency_target_ms": 1000}),
    ],
)
def test_a_batcher_keeps_it_whatever_the_shapes(server, batching, settings):
    (worker,) = server.load("m", BATCHING.format(batching), settings=json.dumps(settings))
    send_chunks(server, "m")
    assert run(server, worker) == [1, 2, 3, 4, 5, 6, 7]


def test_chunks_of_one_shape_still_share_a_batch(server):
    (worker,) = server.load("m", BATCHING.format(""))
    send_chunks(server, "m", [2, 2, 2])
    assert len(worker.batch) == 3


@pytest.fixture(params=["plain", "nested", "streaming"])
def workers(server, request):
    """Two for the first step, which takes a request at a time, and one for the stateful step."""
    first = server.load("first", "max_batch_size: 1", "", "")
    decoupled = "model_transaction_policy { decoupled: true }" * (request.param == "streaming")
    (stateful,) = server.load("stateful", f"{STATEFUL} {decoupled}")
    server.load("inner", f"max_batch_size: 1 ensemble_scheduling {{ {step('stateful', 'X=X', 'Y=Y')} }}")
    steps = step("first", "X=X", "Y=A") + step("inner" if request.param == "nested" else "stateful", "X=A", "Y=Y")
    server.load("e", f"max_batch_size: 1 {decoupled} ensemble_scheduling {{ {steps} }}")
    return *sorted(first, key=lambda worker: worker.id, reverse=True), stateful


def test_a_chunk_that_passes_another_in_an_earlier_step_waits_for_it(server, workers):
    slow, quick, stateful = workers
    calls = send_chunks(server, "e", [2] * 1500)
    assert slow.xs == [[1, 1]]
    assert len(run(server, quick)) == 1499
    assert not stateful.batch
    slow.finish()
    assert run(server, stateful) == [*range(1, 1501)]
    assert all(call.has_ended for call in calls)


def test_the_order_outlasts_a_reload_of_the_ensemble(server, workers):
    slow, quick, stateful = workers
    send_chunks(server, "e", [2])
    old = server.revision("e")
    server.revisions.append(new := type(old).FromString(old.SerializeToString()))
    old.phase, new.id = old.PHASE_DRAINING, 1000
    server.publish()
    server.send("e", (2, 2), sequence_id=9)
    quick.finish()
    slow.finish()
    assert run(server, stateful) == [1, 2]


def test_a_chunk_that_fails_holds_no_other_back(server, workers):
    slow, quick, stateful = workers
    send_chunks(server, "e", [2])
    run(server, slow), run(server, stateful)
    failed, _ = (server.send("e", (x, x), sequence_id=9) for x in (2, 3))
    quick.finish()
    slow.raises("no")
    assert "no" in failed.error
    assert run(server, stateful) == [3]
