import pytest

from trimaran.cluster.roster import LOST, SILENT_TICKS, Roster
from trimaran.wire.proto.control_pb2 import NodeReport


@pytest.fixture
def events():
    return []


@pytest.fixture
def roster(events):
    roster = Roster(lambda *exit: events.append(exit), lambda: events.append(sorted(roster.nodes)))
    roster.tick({"a"})
    roster.hear(NodeReport(id="a", worker_ids=["old"]))
    events.clear()
    return roster


def test_a_node_counts_only_once_ray_knows_it(roster, events):
    gpu = NodeReport.Gpu(uuid="GPU-1", name="T4", compute_capability=[7, 5])
    report = NodeReport(id="b", pool="gpu", cpus=8, gpus={1: gpu})
    roster.hear(report)
    assert not roster.order_for("b").is_accepted

    roster.tick({"a", "b"})
    roster.hear(report)
    roster.hear(report)
    assert events == [["a", "b"]]
    assert (roster.nodes["b"].pool, roster.nodes["b"].gpus) == ("gpu", {1: ("GPU-1", "T4", (7, 5))})


@pytest.mark.parametrize("how", ["dead", "silent", "farewell"])
def test_a_node_goes_before_its_workers_do(roster, events, how):
    roster.started("w", "a")
    if how == "farewell":
        roster.hear(NodeReport(id="a", is_leaving=True))
        roster.hear(NodeReport(id="a"))  # an earlier report that was overtaken
    for _ in range(SILENT_TICKS + 1 if how == "silent" else 1):
        roster.tick(set() if how == "dead" else {"a"})
    assert events == [[], ("w", LOST)]


def test_a_worker_that_nobody_wants_is_killed_but_only_after_adoption(roster):
    report = NodeReport(id="a", worker_ids=["old", "stray"])
    roster.hear(report)
    assert not roster.order_for("a").kill

    assert roster.adopt(["old", "gone"]) == ["gone"]
    roster.hear(report)
    assert roster.order_for("a").kill == ["stray"]


def test_an_exit_is_reported_once(roster, events):
    roster.started("w", "a")
    roster.hear(NodeReport(id="a"))  # it has yet to start
    for _ in range(2):
        roster.hear(NodeReport(id="a", exits={"w": "was killed by SIGSEGV"}))
    roster.vanished("w", "was lost by Ray")
    assert events == [("w", "was killed by SIGSEGV")]


def test_an_adopted_worker_ends_even_if_a_restarted_agent_missed_its_exit(roster, events):
    roster.adopt(["old"])
    roster.hear(NodeReport(id="a"))
    assert events == [("old", "exited")]


def test_the_agents_word_counts_before_rays(roster, events):
    for worker_id in ("running", "never started"):
        roster.started(worker_id, "a")
    roster.hear(NodeReport(id="a", worker_ids=["running"]))
    for worker_id in ("running", "never started"):
        roster.vanished(worker_id, "was lost by Ray")
    assert events == [("never started", "was lost by Ray")]


def test_a_draining_node_stays_for_a_worker_that_is_on_its_way(roster):
    roster.adopt([])
    roster.started("w", "a")
    roster.hear(NodeReport(id="a", is_draining=True))
    assert roster.nodes["a"].is_draining
    assert not roster.order_for("a").may_leave

    roster.hear(NodeReport(id="a", is_draining=True, exits={"w": "exited"}))
    assert roster.order_for("a").may_leave
