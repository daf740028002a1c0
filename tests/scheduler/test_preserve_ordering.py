"""`preserve_ordering`, through real pools."""

import pytest

from tests.scheduler.simulation import Simulation
from trimaran.scheduler import preserve_ordering as ordering

ORDERED = "max_batch_size: 4 dynamic_batching { preserve_ordering: true }"


@pytest.fixture
def server(monkeypatch):
    return Simulation(monkeypatch, cache_options={"local": {"size": "100000"}})


def ended(*calls):
    return [call.has_ended for call in calls]


def test_a_request_that_joins_an_earlier_batch_still_waits_for_the_odd_shape_before_it(server):
    (worker,) = server.load("m", ORDERED)
    calls = [server.send("m", x, settle=False) for x in (1, (2, 2), 3)]
    server.settle()
    assert worker.xs == [1, 3]
    worker.finish()
    assert ended(*calls) == [True, False, False]
    worker.finish()
    assert [call.result["Y"] for call in calls] == [1, [2, 2], 3]


def test_a_cache_hit_waits_for_running_and_queued_requests(server):
    (worker,) = server.load("m", f"{ORDERED} response_cache {{ enable: true }}")
    server.send("m", 1)
    worker.finish()
    running, queued, hit = (server.send("m", x) for x in (2, 3, 1))
    worker.finish()
    assert ended(running, queued, hit) == [True, False, False]
    worker.finish()
    assert hit.result == {"Y": 1} and not worker.batch


def test_refusals_and_timeouts_do_not_wait_and_hold_nobody_up(server):
    (worker,) = server.load("m", ORDERED, settings='{"queue": {"max_requests": 1, "timeout_ms": 5}}')
    running, late, refused = (server.send("m", x) for x in (1, 2, 3))
    assert "Exceeds maximum queue size" in refused.error
    server.advance(5)
    assert "timeout expired" in late.error
    last = server.send("m", 4)
    worker.finish()
    worker.finish()
    assert (running.result, last.result) == ({"Y": 1}, {"Y": 4})


def test_cancelling_a_queued_request_lets_those_behind_it_out(server):
    (worker,) = server.load("m", ORDERED)
    _, odd, last = (server.send("m", x, settle=False) for x in (1, (2, 2), 3))
    server.settle()
    server.retire(worker)
    worker.finish()
    assert not last.has_ended
    odd.cancel()
    assert last.result == {"Y": 3}


def test_a_models_call_to_itself_does_not_wait_for_its_caller(server):
    other, _ = server.load("m", ORDERED, "", "")
    inner = server.send("m", 2, parent=server.send("m", 1))
    other.finish()
    assert inner.result == {"Y": 2}


@pytest.mark.parametrize("limit", ["DEFAULT_MAX_REQUESTS", "DEFAULT_MAX_BYTES"])
def test_responses_do_not_pile_up_behind_a_slow_request_without_bound(server, monkeypatch, limit):
    monkeypatch.setattr(ordering, limit, 1)
    quick, slow = server.load("m", ORDERED, "", "")
    first, second = server.send("m", 1), server.send("m", 2)
    quick.finish()
    assert "Exceeds maximum queue size" in server.send("m", 3).error
    slow.finish()
    assert ended(first, second, server.send("m", 4)) == [True, True, False]
