import random
from collections import Counter

from trimaran.control.owners import GRACE_S, MOVING_GRACE_S, STARTING_GRACE_S, Membership, WorkerReports, assign, group
from trimaran.wire.proto.control_pb2 import WorkerReport

STARTING, READY, STOPPING = WorkerReport.STATE_STARTING, WorkerReport.STATE_READY, WorkerReport.STATE_STOPPING


def alone(count):
    return [[f"m{number}"] for number in range(count)]


def moved(before, after):
    return {model for model in before if after[model] != before[model]}


def test_a_new_scheduler_gets_its_share_and_nothing_else_moves():
    two = assign(alone(12), {}, ["a", "b"], [])
    three = assign(alone(12), two, ["a", "b", "c"], [])
    assert Counter(two.values()) == {"a": 6, "b": 6}
    assert Counter(three.values()) == {"a": 4, "b": 4, "c": 4}
    assert {three[model] for model in moved(two, three)} == {"c"}


def test_only_the_models_of_a_scheduler_that_goes_move():
    three = assign(alone(12), {}, ["a", "b", "c"], [])
    two = assign(alone(12), three, ["a", "b"], [])
    assert {three[model] for model in moved(three, two)} == {"c"}
    assert Counter(two.values()) == {"a": 6, "b": 6}


def test_models_stay_with_a_scheduler_that_is_awaited_or_has_no_successor():
    before = assign(alone(4), {}, ["a", "b"], [])
    assert assign(alone(4), before, ["a"], ["b"]) == before
    assert assign(alone(4), before, [], []) == before


def test_models_with_anything_in_common_form_a_group():
    ties = {"outer": ["inner"], "inner": ["step"], "step": [("resource", "r")], "user": [("resource", "r")], "r": []}
    assert group(ties) == [["inner", "outer", "step", "user"], ["r"]]


def test_any_assignment_keeps_groups_whole_and_is_stable():
    chance, owners = random.Random(1), {}
    for _ in range(300):
        names = [f"m{number}" for number in range(chance.randint(1, 20))]
        groups = group({name: chance.sample(names, chance.random() < 0.3) for name in names})
        available = chance.sample("abcde", chance.randint(1, 5))
        owners = assign(groups, owners, available, [])
        loads = [list(owners.values()).count(taker) for taker in available]
        assert sorted(owners) == sorted(names) and sum(loads) == len(names)
        assert all(len({owners[model] for model in models}) == 1 for models in groups)
        assert max(loads) - min(loads) <= max(map(len, groups))
        assert assign(groups, owners, available, []) == owners


def test_a_scheduler_that_falls_away_has_a_grace_unless_it_was_leaving():
    membership = Membership([], 0)
    membership.update({"a": False, "b": False, "c": True}, 0)
    assert membership.available == ["a", "b"]
    membership.update({"a": False}, 10)
    assert (membership.absent, membership.wake_s()) == (["b"], 10 + GRACE_S)
    membership.update({"a": False}, 10 + GRACE_S)
    assert membership.absent == []


def test_a_restarted_control_waits_for_the_schedulers_that_it_knew():
    membership = Membership(["a", "b"], 0)
    membership.update({"a": False}, STARTING_GRACE_S - 1)
    assert membership.absent == ["b"]
    membership.update({"a": False}, STARTING_GRACE_S)
    assert membership.absent == []


def test_a_worker_stays_ready_while_it_moves_but_not_for_ever():
    worker_reports = WorkerReports([], 0)

    def merged(now_s, *states):
        return [
            each.state for each in worker_reports.merge([WorkerReport(worker_id="w", state=s) for s in states], now_s)
        ]

    assert merged(0, READY) == merged(1) == merged(2, STARTING) == merged(3, READY, STOPPING) == [READY]
    assert merged(4) == [READY]
    assert merged(worker_reports.wake_s()) == []
    assert merged(5 + MOVING_GRACE_S, STOPPING) == [STOPPING]
