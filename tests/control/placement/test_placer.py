"""Instances follow the nodes. The clock, the nodes and the workers are made up."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.control.made_up_cluster import MadeUpCluster, node
from trimaran.control.catalog import build_index
from trimaran.control.reconciler import MAX_BACK_OFF_S, STABLE_S
from trimaran.control.revision import NodeDevice


def serving(*nodes, **needs):
    cluster = MadeUpCluster(*(node(each) if isinstance(each, str) else each for each in nodes))
    cluster.serve(**needs)
    cluster.finish()
    return cluster


def index(cluster):
    return {entry.name: (entry.state, entry.reason) for entry in build_index(cluster.state, ())}


def test_a_node_that_joins_gets_the_count_with_threads_from_its_own_cpus():
    cluster = serving(node("a", cpus=8), count=2)
    cluster.join(node("b", cpus=32))
    cluster.finish()
    threads = [(instance.spec.node, instance.threads) for instance in cluster.revision().all_instances]
    assert threads == [("a", 4), ("a", 4), ("b", 16), ("b", 16)]


def test_totals_go_to_the_nodes_with_the_most_cpus_to_spare():
    cluster = MadeUpCluster(node("a", cpus=4), node("b", cpus=12))
    for number in range(8):
        cluster.serve(f"m{number}", total=1)
    assert Counter(cluster.workers.values()) == {"a": 2, "b": 6}


def test_a_crowded_total_spreads_to_new_nodes_and_never_has_fewer_ready():
    cluster = serving("a", total=4)
    for name, expected in [("b", [2, 2]), ("c", [1, 1, 2]), ("d", [1, 1, 1, 1]), ("e", [1, 1, 1, 1])]:
        cluster.join(node(name))
        assert (cluster.serving().total(), cluster.retiring()) == (4, [])
        cluster.finish()
        assert sorted(cluster.serving().values()) == expected


def test_scaling_down_leaves_the_rest_spread():
    cluster = serving("a", "b", "c", total=7)
    cluster.set_total(3)
    assert cluster.serving() == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("total", [None, 1])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_draining_node_serves_until_a_replacement_that_comes_later_is_ready(total, restarts):
    cluster = serving("old", total=total)
    for step in (lambda: cluster.drain("old"), lambda: cluster.wait(1000), lambda: cluster.join(node("new"))):
        step()
        if restarts:
            cluster.restart_control()
        assert cluster.serving() == {"old": 1}
    (replacement,) = cluster.loading()
    cluster.report(replacement, "READY")
    assert (cluster.serving(), len(cluster.retiring())) == ({"new": 1}, 1)


def test_a_replacement_that_fails_to_load_tries_each_node_in_turn_while_the_old_instance_serves():
    cluster = serving("old", total=1)
    cluster.join(node("a", cpus=8), node("b", cpus=4), node("c", cpus=2))
    cluster.drain("old")
    tried = []
    for _ in range(6):
        (worker_id,) = cluster.loading()
        tried.append((cluster.workers[worker_id], cluster.revision().all_instances[-1].threads))
        cluster.report(worker_id, "FAILED", "no memory")
        cluster.wait(MAX_BACK_OFF_S)
        assert (cluster.serving(), cluster.revision().is_failing) == ({"old": 1}, False)
    assert tried == [("a", 8), ("b", 4), ("c", 2), ("c", 2), ("a", 8), ("b", 4)]


def test_a_lost_node_s_instances_are_placed_elsewhere():
    cluster = serving("a", "b", "c", total=3)
    cluster.lose("b")
    cluster.finish()
    assert (cluster.serving().total(), cluster.revision().last_death) == (3, "was lost with its node")


def test_with_every_node_gone_a_model_says_what_it_waits_for_and_comes_back_with_it():
    cluster = serving(node("a", "large", gpus=[0]), "b", kind="GPU", pool="large")
    cluster.lose("a")
    cluster.join(node("c", "large"), node("d", gpus=[0]))
    assert index(cluster) == {"m": ("UNAVAILABLE", "it waits for a node of pool 'large' with a GPU")}
    assert (cluster.workers, cluster.revision().is_failing) == ({}, False)
    cluster.join(node("e", "large", gpus=[0, 1]))
    cluster.finish()
    assert (index(cluster), cluster.serving()) == ({"m": ("READY", "")}, {"e": 2})


def test_a_crash_loop_shows_in_the_index_until_a_worker_stays_up_and_harms_no_other_model():
    cluster = serving("a")
    cluster.serve("other")
    cluster.finish()
    (neighbour,) = (instance.worker_id for instance in cluster.revision("other").all_instances)
    for status in (1, 2, 3):
        cluster.wait(1)
        cluster.finish()
        assert index(cluster)["m"] == ("READY", "")
        cluster.end(cluster.revision().all_instances[0].worker_id, f"exited with status {status}")
    reason = "crash loop: 3 restarts, and the last worker exited with status 3"
    assert index(cluster) == {"m": ("UNAVAILABLE", reason), "other": ("READY", "")}
    cluster.wait(1)
    cluster.finish()
    cluster.wait(STABLE_S - 1)
    assert index(cluster)["m"] == ("READY", reason)
    cluster.wait(1)
    assert (index(cluster)["m"], cluster.revision().restarts) == (("READY", ""), 3)
    assert neighbour in cluster.workers


POOLS = st.sampled_from(["p", "q"])
TOTALS = st.none() | st.integers(0, 6)
NEEDS = st.fixed_dictionaries(
    {"count": st.integers(1, 2), "kind": st.sampled_from(["CPU", "GPU"]), "total": TOTALS, "pool": st.none() | POOLS}
)
EVENTS = st.one_of(
    st.tuples(st.just("join"), st.tuples(POOLS, st.integers(1, 8), st.integers(0, 2).map(range))),
    st.tuples(st.just("scale"), st.tuples(st.integers(0, 2), TOTALS)),
    st.tuples(
        st.sampled_from(["drain", "lose", "ready", "fail", "crash", "stop", "wait", "restart", "finish"]),
        st.integers(0, 20),
    ),
)


def happen(cluster, models, number, event, detail):
    def pick(options):
        return [list(options)[detail % len(options)]] if options else []

    match event:
        case "join":
            cluster.join(node(f"n{number}", *detail))
        case "scale":
            cluster.set_total(detail[1], models[detail[0] % len(models)])
        case "drain" | "lose":
            for name in pick(cluster.nodes):
                getattr(cluster, event)(name)
        case "ready" | "fail":
            for worker_id in pick(cluster.loading()):
                cluster.report(worker_id, "READY" if event == "ready" else "FAILED", "no memory")
        case "crash" | "stop":
            for worker_id in pick(cluster.workers if event == "crash" else cluster.retiring()):
                cluster.end(worker_id)
        case "wait":
            cluster.wait(detail)
        case "restart":
            cluster.restart_control()
        case "finish":
            cluster.finish()


def eligible_devices(cluster, needs):
    nodes = [each for each in cluster.nodes.values() if not each.is_draining and needs.pool in (None, each.pool)]
    return [
        NodeDevice(each.id, gpu) for each in nodes for gpu in (each.gpus if needs.groups[0].kind == "GPU" else [None])
    ]


def wanted_count(cluster, needs):
    per_device = needs.groups[0].count * max(1, len(eligible_devices(cluster, needs)))
    return per_device if needs.total is None else needs.total


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(NEEDS, min_size=1, max_size=3), st.lists(EVENTS, min_size=10, max_size=40))
def test_whatever_happens_control_gives_up_no_capacity_and_ends_with_what_is_wanted(all_needs, events):
    cluster = MadeUpCluster(node("first", "p", gpus=[0]))
    models = [f"m{number}" for number in range(len(all_needs))]
    for model, needs in zip(models, all_needs, strict=True):
        cluster.serve(model, **needs)
    cluster.finish()

    for number, (event, detail) in enumerate(events):
        before = {model: cluster.serving(model).total() for model in models}
        happen(cluster, models, number, event, detail)
        assert cluster.workers.keys() == {instance.worker_id for _, instance in cluster.state.instances()} - {""}
        for model in models if event not in ("lose", "crash") else ():
            wanted = wanted_count(cluster, cluster.revision(model).needs)
            assert cluster.serving(model).total() >= min(before[model], wanted)

    cluster.wait(MAX_BACK_OFF_S)
    cluster.finish()
    cluster.wait(STABLE_S)
    for revision in map(cluster.revision, models):
        needs, found = revision.needs, Counter(instance.spec.device for instance in revision.all_instances)
        if devices := eligible_devices(cluster, needs):
            assert found.total() == wanted_count(cluster, needs)
            assert found.keys() <= set(devices)
            assert needs.total is not None or set(found.values()) == {needs.groups[0].count}
            assert revision.status_reason == ""
        else:
            assert bool(revision.shortage) == (needs.total != 0)
    assert cluster.placer.fleet.instances == Counter(instance.spec.device for _, instance in cluster.state.instances())
    assert cluster.reconciler.wake_s() == float("inf")
