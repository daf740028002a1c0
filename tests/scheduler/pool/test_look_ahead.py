"""A busy instance gets its next full batch early, and nothing that the queue promises is bent by that."""

import json

import pytest

from tests.scheduler.simulation import Simulation
from trimaran.wire.messages import Executed, Recall

PAIRS = "max_batch_size: 2 dynamic_batching {{ {} }}"
PRIORITIES = "priority_levels: 2 default_priority_level: 2"


@pytest.fixture
def server(monkeypatch):
    return Simulation(monkeypatch)


def load(server, batching="", instances=1, **settings):
    workers = server.load("m", PAIRS.format(batching), *[""] * instances, settings=json.dumps(settings))
    return workers[0] if instances == 1 else workers


def send(server, *xs, **fields):
    return [server.send("m", x, **fields) for x in xs]


def test_only_a_full_batch_goes_ahead_and_only_one(server):
    worker = load(server)
    send(server, 0, 1)
    assert (worker.xs, worker.xs_ahead) == ([0], [])
    send(server, 2, 3, 4)
    assert (worker.xs, worker.xs_ahead, worker.pool.pending) == ([0], [1, 2], 4)
    worker.finish()
    assert (worker.xs, worker.xs_ahead, worker.pool.pending) == ([1, 2], [3, 4], 2)


def test_its_wait_counts_as_time_in_the_queue(server):
    worker = load(server)
    send(server, 0, 1, 2)
    for _ in range(2):
        server.advance(10)
        worker.finish()
    assert worker.pool.statistics.queue_ns == worker.instance.work.queue_ns == 2 * 10_000_000
    assert worker.instance.work.busy_ns == worker.pool.activity.busy_ns == 20_000_000


@pytest.mark.parametrize(
    "batching, queue",
    [("default_queue_policy { max_queue_size: 3 }", {}), ("", {"max_requests": 3}), ("", {"max_bytes": 12})],
)
def test_it_counts_against_the_queues_limits_until_it_starts(server, batching, queue):
    worker = load(server, batching, queue=queue)
    *accepted, refused = send(server, 0, 1, 2, 3, 4)
    assert worker.xs_ahead == [1, 2]
    assert "Exceeds maximum queue size" in refused.error
    worker.finish()
    assert not any(call.has_ended for call in accepted[1:] + send(server, 5, 6))


def test_a_request_in_it_times_out_on_time_and_the_other_stays_first(server):
    worker = load(server, "default_queue_policy { default_timeout_microseconds: 10000 }")
    _, early = send(server, 0, 1)
    server.advance(5)
    send(server, 2, 3)
    server.advance(4.9)
    assert (worker.xs_ahead, early.has_ended) == ([1, 2], False)
    server.advance(0.1)
    assert "Request timeout expired" in early.error
    worker.finish()
    assert worker.xs == [2, 3]


def test_a_higher_priority_goes_before_it(server):
    worker = load(server, PRIORITIES)
    send(server, 0, 1, 2)
    send(server, 3, priority=1)
    worker.finish()
    assert worker.xs == [3, 1]


def test_another_instance_does_not_start_a_lower_priority_while_it_waits(server):
    workers = load(server, PRIORITIES, instances=2)
    send(server, 0, 0, 1, 2, priority=1)
    (other,) = (worker for worker in workers if not worker.ahead)
    send(server, 3)
    other.finish()
    assert other.xs == [1, 2]


def hear_recalls(*workers):
    for worker in workers:
        for recall in [each for each in worker.side_messages if type(each) is Recall]:
            worker.hear_recall(recall)


def test_no_lower_priority_goes_ahead_while_a_higher_one_is_on_its_way_back(server):
    workers = load(server, PRIORITIES, instances=2)
    for worker in workers:
        worker.is_deaf = True
    send(server, 0, 0, 1, 2, priority=1)
    (other,) = (worker for worker in workers if not worker.ahead)
    send(server, 8, 9)
    hear_recalls(*workers)
    other.finish()
    assert other.xs == [1, 2]


def test_recalled_batches_come_back_in_their_order(server):
    workers = load(server, PRIORITIES, instances=2)
    send(server, 0, 0, 1, 2, 3, 4)
    send(server, 9, priority=1)
    for expected in ([9, 1], [2, 3], [4]):
        workers[0].finish()
        assert workers[0].xs == expected


def test_a_timeout_does_not_wait_for_a_worker_that_hears_nothing(server):
    worker = load(server, queue={"timeout_ms": 100})
    worker.is_deaf = True
    _, early = send(server, 0, 1)
    server.advance(50)
    (late,) = send(server, 2)
    server.advance(60)
    assert "Request timeout expired" in early.error
    assert not late.has_ended
    server.advance(40)
    assert "Request timeout expired" in late.error
    hear_recalls(worker)
    worker.finish()
    assert (worker.batch, worker.pool.holds, worker.pool.statistics.failures["REJECTED"].count) == (None, 0, 2)


def test_a_recall_that_is_not_heard_keeps_no_idle_instance_from_other_batches(server):
    workers = load(server, instances=3)
    send(server, 0, 0, 0, 1, 2, 3, 4)
    deaf, _, idle = sorted(workers, key=lambda worker: worker.xs_ahead or [9])
    deaf.is_deaf = True
    idle.finish()
    server.advance(10)
    assert idle.xs == [3, 4]


def test_a_request_that_is_cancelled_in_it_does_not_run(server):
    worker = load(server)
    _, cancelled, _ = send(server, 0, 1, 2)
    cancelled.cancel()
    server.settle()
    assert "cancelled" in cancelled.error
    worker.finish()
    assert worker.xs == [2]


def test_a_recall_that_comes_too_late_changes_nothing(server):
    worker = load(server, PRIORITIES)
    worker.is_deaf = True
    _, *calls = send(server, 0, 1, 2) + send(server, 3, priority=1)
    for _ in range(3):
        worker.finish()
    assert [call.result["Y"] for call in calls] == [1, 2, 3]


def test_a_recall_may_be_heard_just_after_the_batch_before_has_ended(server):
    worker = load(server, PRIORITIES)
    worker.is_deaf = True
    send(server, 0, 1, 2) + send(server, 3, priority=1)
    (recall,) = (each for each in worker.side_messages if type(each) is Recall)
    worker.batch = worker.ahead = None
    worker.pool.executed(worker.instance, Executed([], 0))
    worker.pool.recalled(worker.instance, recall.number)
    assert worker.xs == [3, 1]
    assert (worker.pool.pending, worker.instance.work.requests) == (1, 3)
    assert worker.pool.statistics.batch_reasons.total() == 2


def test_an_idle_instance_takes_it_over(server):
    workers = load(server, instances=2)
    send(server, 0, 0, 1, 2)
    (other,) = (worker for worker in workers if not worker.ahead)
    other.finish()
    assert other.xs == [1, 2]


def test_it_does_not_starve_behind_a_stuck_batch_while_the_queue_is_never_empty(server):
    stuck, other = load(server, instances=2)
    calls = send(server, *range(20))
    behind = stuck.xs_ahead
    for _ in range(5):
        other.finish()
    assert [calls[x].result["Y"] for x in behind] == behind != []


@pytest.mark.parametrize("replay", [False, True])
def test_it_goes_back_to_the_queue_when_its_worker_dies(server, replay):
    worker = load(server, replay=replay)
    _, *calls = send(server, 0, 1, 2, 3)
    worker.die()
    worker = server.add_worker("m")
    if replay:
        assert (worker.xs, worker.xs_ahead) == ([0], []), "if it is what kills, it must die as the running batch"
        worker.finish()
    assert worker.xs == [1, 2]
    assert not any(call.job.has_lost_worker for call in calls)


def test_without_replay_it_does_not_run_again_if_it_may_have_started(server):
    worker = load(server)
    _, *calls = send(server, 0, 1, 2)
    worker.drop(was_read_to_end=False)
    server.advance(1000)
    assert all("died while it ran" in call.error for call in calls)


def test_it_is_refused_with_the_queue_when_the_model_is_unloaded(server):
    worker = load(server)
    _, *calls = send(server, 0, 1, 2)
    assert worker.xs_ahead
    server.revisions.clear()
    server.publish()
    assert all("was unloaded" in call.error for call in calls)


@pytest.mark.parametrize("settings", [{"latency_target_ms": 1000}, {"execution_timeout_ms": 1000}])
def test_there_is_none_where_it_could_do_harm(server, settings):
    worker = load(server, **settings)
    send(server, *range(6))
    assert worker.xs and not worker.xs_ahead


def test_there_is_none_for_requests_of_a_sequence(server):
    worker = load(server)
    send(server, *range(6), sequence_id=1)
    assert worker.xs and not worker.xs_ahead


def test_there_is_none_for_a_decoupled_model(server):
    (worker,) = server.load("m", "max_batch_size: 1 model_transaction_policy { decoupled: true }")
    send(server, 0, 1)
    assert worker.xs and not worker.xs_ahead


def test_there_is_none_under_the_rate_limiter(monkeypatch):
    server = Simulation(monkeypatch, resources=[])
    worker = load(server)
    send(server, *range(6))
    assert worker.xs and not worker.xs_ahead
