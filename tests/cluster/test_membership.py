import pytest

from trimaran.cluster.membership import LOST, SILENT_TICKS, Membership
from trimaran.wire.proto.control_pb2 import NodeReport


@pytest.fixture
def events():
    return []


@pytest.fixture
def membership(events):
    membership = Membership(lambda *exit: events.append(exit), lambda: events.append(sorted(membership.nodes)))
    membership.tick({"a"})
    membership.apply_report(NodeReport(id="a", worker_ids=["old"]))
    events.clear()
    return membership


def test_a_node_counts_only_once_ray_knows_it(membership, events):
    gpu = NodeReport.Gpu(uuid="GPU-1", name="T4", compute_capability=[7, 5])
    report = NodeReport(id="b", pool="gpu", cpus=8, gpus={1: gpu})
    membership.apply_report(report)
    assert not membership.order_for("b").is_accepted

    membership.tick({"a", "b"})
    membership.apply_report(report)
    membership.apply_report(report)
    assert events == [["a", "b"]]
    assert (membership.nodes["b"].pool, membership.nodes["b"].gpus) == ("gpu", {1: ("GPU-1", "T4", (7, 5))})


@pytest.mark.parametrize("how", ["dead", "silent", "farewell"])
def test_a_node_goes_before_its_workers_do(membership, events, how):
    membership.started("w", "a")
    if how == "farewell":
        membership.apply_report(NodeReport(id="a", is_leaving=True))
        membership.apply_report(NodeReport(id="a"))  # an earlier report that was overtaken
    for _ in range(SILENT_TICKS + 1 if how == "silent" else 1):
        membership.tick(set() if how == "dead" else {"a"})
    assert events == [[], ("w", LOST)]


def test_a_worker_that_nobody_wants_is_killed_but_only_after_adoption(membership):
    report = NodeReport(id="a", worker_ids=["old", "stray"])
    membership.apply_report(report)
    assert not membership.order_for("a").kill

    assert membership.adopt(["old", "gone"]) == ["gone"]
    membership.apply_report(report)
    assert membership.order_for("a").kill == ["stray"]


def test_an_exit_is_reported_once(membership, events):
    membership.started("w", "a")
    membership.apply_report(NodeReport(id="a"))  # it has yet to start
    for _ in range(2):
        membership.apply_report(NodeReport(id="a", exits={"w": "was killed by SIGSEGV"}))
    membership.lost_by_ray("w", "was lost by Ray")
    assert events == [("w", "was killed by SIGSEGV")]


def test_an_adopted_worker_ends_even_if_a_restarted_agent_missed_its_exit(membership, events):
    membership.adopt(["old"])
    membership.apply_report(NodeReport(id="a"))
    assert events == [("old", "exited")]


def test_the_agents_word_counts_before_rays(membership, events):
    for worker_id in ("running", "never started"):
        membership.started(worker_id, "a")
    membership.apply_report(NodeReport(id="a", worker_ids=["running"]))
    for worker_id in ("running", "never started"):
        membership.lost_by_ray(worker_id, "was lost by Ray")
    assert events == [("never started", "was lost by Ray")]


def test_a_draining_node_stays_for_a_worker_that_is_on_its_way(membership):
    membership.adopt([])
    membership.started("w", "a")
    membership.apply_report(NodeReport(id="a", is_draining=True))
    assert membership.nodes["a"].is_draining
    assert not membership.order_for("a").may_leave

    membership.apply_report(NodeReport(id="a", is_draining=True, exits={"w": "exited"}))
    assert membership.order_for("a").may_leave
