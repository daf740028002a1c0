"""Replay, hung instances and overload, on a real router with a fake clock."""

import json

import pytest

from tests.scheduler.made_up import step
from tests.scheduler.simulation import Simulation, row
from trimaran.model.errors import Code
from trimaran.model.request import Request, Response
from trimaran.scheduler.job import Job

BATCHING = "max_batch_size: 4 dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 1000 }"
ALONE = "max_batch_size: 1"
RESHAPED = """
input { name: "X" data_type: TYPE_INT32 dims: 1 reshape { shape: [] } }
output { name: "Y" data_type: TYPE_INT32 dims: -1 }
"""


@pytest.fixture
def server(monkeypatch):
    return Simulation(monkeypatch)


def load(server, config=BATCHING, model="m", **settings):
    (worker,) = server.load(model, config, settings=json.dumps(settings))
    return worker


def send(server, *xs, model="m"):
    return [server.send(model, x) for x in xs]


def test_a_dead_instance_keeps_no_tensors(server):
    worker = load(server, ALONE)
    send(server, 1)
    assert worker.instance.batch
    worker.die()
    assert (worker.instance.batch, worker.instance.jobs) == (None, {})


def test_a_dead_workers_requests_run_again_alone_and_first(server):
    worker = load(server, replay=True)
    calls = send(server, 1, 2, 3, 4, 5, 6)
    old_numbers = {request.call for request in worker.batch}
    worker.die()
    worker, batches = server.add_worker("m"), []
    while worker.batch:
        assert old_numbers.isdisjoint(request.call for request in worker.batch)
        batches.append(worker.xs)
        worker.finish()
    assert batches == [[1], [2], [3], [4, 5, 6]]
    assert [call.result["Y"] for call in calls] == [1, 2, 3, 4, 5, 6]


def test_only_the_request_that_kills_a_second_worker_fails(server):
    worker = load(server, replay=True)
    guilty, *innocent = send(server, 1, 2, 3)
    worker.die()
    server.add_worker("m").die("was killed by SIGSEGV")
    assert "two workers died while they ran this request" in guilty.error
    assert guilty.error.endswith("was killed by SIGSEGV")
    assert guilty.responses[-1].failure.code == Code.INTERNAL
    worker = server.add_worker("m")
    worker.finish()
    worker.finish()
    assert [call.result["Y"] for call in innocent] == [2, 3]


def test_without_replay_the_failure_names_the_cause(server):
    worker = load(server, ALONE)
    running, queued = send(server, 1, 2)
    worker.die("was killed by SIGSEGV")
    assert running.error.endswith("is being replaced: its worker was killed by SIGSEGV")
    server.add_worker("m").finish()
    assert queued.result == {"Y": 2}


def test_the_cause_is_awaited_for_a_second_at_most(server):
    worker = load(server, ALONE)
    (running,) = send(server, 1)
    worker.die(cause="")
    server.advance(999)
    assert not running.has_ended
    server.advance(1)
    assert "has exited or is cut off" in running.error


def test_a_batch_that_raises_is_retried_apart(server):
    worker = load(server, replay=True)
    first, guilty, last = send(server, 1, 2, 3)
    worker.raises("2 is bad")
    worker.finish()
    assert worker.xs == [2]
    worker.raises("2 is bad")
    worker.finish()
    assert (first.result, guilty.error, last.result, worker.batch) == ({"Y": 1}, "2 is bad", {"Y": 3}, None)


def test_without_replay_a_batch_that_raises_fails(server):
    worker = load(server)
    calls = send(server, 1, 2, 3)
    worker.raises("2 is bad")
    assert [call.error for call in calls] == ["2 is bad"] * 3


def test_a_stream_is_replayed_only_until_it_has_started(server):
    worker = load(server, BATCHING + " model_transaction_policy { decoupled: true }", replay=True)
    started, *_ = send(server, 1, 2, 3)
    worker.respond(Response(worker.batch[0].call, [row("Y", 1)], final=False))
    worker.die()
    assert "died while it ran" in started.error
    assert server.add_worker("m").xs == [2]


def test_a_replay_can_be_cancelled_and_times_out_afresh(server):
    worker = load(server, replay=True, queue={"timeout_ms": 50})
    cancelled, *late = send(server, 1, 2, 3)
    server.advance(500)
    worker.die()
    cancelled.cancel()
    assert cancelled.error == "Request was cancelled"
    server.advance(49)
    assert worker.pool.pending == 2
    server.advance(1)
    assert all("Request timeout expired" in call.error for call in late)
    assert worker.pool.holds == 0


def test_replays_fail_when_no_replacement_can_load(server):
    worker = load(server, replay=True)
    calls = send(server, 1, 2, 3, 4)
    worker.die()
    server.revision("m").failing, server.revision("m").unready_reason = True, "it is in a crash loop"
    server.publish()
    assert {call.error for call in [*calls, *send(server, 5)]} == {"model 'm' is not ready: it is in a crash loop"}


def test_the_successor_takes_over_when_a_draining_revisions_last_worker_dies(server):
    (old,) = server.load("m", ALONE, tensors=RESHAPED, settings='{"replay": true}')
    running, queued = send(server, 1, 2)
    (new,) = server.load("m", ALONE, tensors=RESHAPED)
    old.die()
    del server.revisions[0]
    server.publish()
    assert new.batch[0].inputs[0].shape == (1,)
    for x in (1, 2):
        assert new.xs == [x]
        new.answer(row("Y", x))
    assert (running.result, queued.result) == ({"Y": 1}, {"Y": 2})


def test_a_reshaped_request_outlasts_a_reload_of_its_sleeping_model(server):
    (worker,) = server.load("m", ALONE, tensors=RESHAPED)
    server.retire(worker)
    (call,) = send(server, 7)
    (worker,) = server.load("m", ALONE, tensors=RESHAPED)
    assert worker.batch[0].inputs[0].shape == (1,)
    worker.answer(row("Y", 7))
    assert call.result == {"Y": 7}


def test_an_ensembles_step_is_replayed_by_itself(server):
    worker = load(server, ALONE, replay=True)
    server.load("e", f"{ALONE} ensemble_scheduling {{ {step('m', 'X=X', 'Y=Y')} }}")
    (call,) = send(server, 7, model="e")
    worker.die()
    server.add_worker("m").finish()
    assert call.result == {"Y": 7}


def test_a_late_request_finds_a_revision_that_this_scheduler_never_saw(server):
    worker = load(server, ALONE)
    server.router.submit(Job([Request([row("X", 7)], [], revision=999)], None, [0], server.now_ns), ("m", 1))
    server.settle()
    assert worker.xs == [7]


def test_each_batch_has_the_whole_execution_timeout(server):
    worker = load(server, ALONE, execution_timeout_ms=100)
    slow, hung, queued = send(server, 1, 2, 3)
    server.advance(99)
    worker.finish()
    server.advance(99)
    assert not worker.is_stopped
    server.advance(1)
    assert worker.is_stopped
    assert "ran for longer than 100 ms" in hung.error
    worker = server.add_worker("m")
    worker.finish()
    server.advance(1000)
    assert (slow.result, queued.result, worker.is_stopped) == ({"Y": 1}, {"Y": 3}, False)


def test_only_the_request_that_hangs_again_times_out(server):
    load(server, replay=True, execution_timeout_ms=100)
    hung, *others = send(server, 1, 2, 3)
    server.advance(100)
    server.add_worker("m")
    server.advance(100)
    assert hung.responses[-1].failure.code == Code.DEADLINE_EXCEEDED
    assert not any(call.has_ended for call in others)


@pytest.mark.parametrize(
    "label", [{"id": "x" * 600}, {"parameters": {"note": "x" * 600}}, {"parameters": {"x" * 600: 1}}]
)
def test_a_queues_bytes_include_ids_and_parameters(server, label):
    load(server, ALONE, queue={"max_bytes": 1000})
    _running, queued, refused = (server.send("m", 1, **label) for _ in range(3))
    assert not queued.has_ended
    assert "Exceeds maximum queue size of 1000 bytes" in refused.error


def test_an_overloaded_model_leaves_room_for_others_and_gives_it_all_back(monkeypatch):
    server = Simulation(monkeypatch, request_memory_bytes=100 * 1028)  # a hundred of these requests
    busy, other = load(server, ALONE), load(server, ALONE, "other")
    for _ in range(2):
        refused = [call for call in send(server, *range(100)) if call.has_ended]
        assert len(refused) == 25
        assert refused[0].responses[-1].failure.code == Code.UNAVAILABLE
        assert "--request-memory-limit" in refused[0].error
        assert sum(not call.has_ended for call in send(server, *range(100), model="other")) == 18
        for worker in (busy, other):
            while worker.batch:
                worker.finish()


def test_a_request_larger_than_the_room_runs_if_it_is_alone(monkeypatch):
    server = Simulation(monkeypatch, request_memory_bytes=1)
    worker = load(server, ALONE)
    server.load("e", f"{ALONE} ensemble_scheduling {{ {step('m', 'X=X', 'Y=Y')} }}")
    alone, second = send(server, 1, 2, model="e")
    worker.finish()
    assert alone.result == {"Y": 1}
    assert "overloaded" in second.error
