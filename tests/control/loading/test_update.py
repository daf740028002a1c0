"""Updates of a model on a real controller, with made-up workers that do what each test says."""

import asyncio
import json

import pytest

from tests.control.made_up_cluster import node
from tests.control.world import ALL_VERSIONS, ENSEMBLE, World, instances
from trimaran.control.catalog import build_index
from trimaran.model.errors import ServingError, invalid
from trimaran.wire.proto.control_pb2 import WorkerReport


@pytest.fixture
def world(tmp_path):
    with asyncio.Runner() as runner:
        yield World(tmp_path, runner)


def test_one_worker_inspects_then_all_load_and_only_then_is_it_served(world):
    task = world.begin(instances(2), {"trimaran.yaml": b"queue: {max_requests: 5}"}, auto_complete=True)
    (inspector,) = world.starting
    assert world.phases == ["INSPECTING"]
    completed = json.loads(world.specs[inspector]["config_to_complete"]) | {"max_batch_size": 4}
    world.tell("INSPECTED", inspector, detail=json.dumps(completed))
    (other,) = world.starting
    assert world.specs[other]["config_to_complete"] == ""
    assert [spec["threads"] for spec in world.specs.values()] == [4, 4]
    world.tell("READY", inspector)
    assert (world.phases, task.done()) == (["LOADING"], False)
    world.tell("READY", other)
    task.result()
    (revision,) = world.revisions
    assert (world.phases, revision.config.max_batch_size, revision.load_duration_s > 0) == (["SERVING"], 4, True)
    assert json.loads(revision.settings_json)["queue"]["max_requests"] == 5


def test_the_switch_waits_until_the_scheduler_knows_the_revision(world):
    world.applies_catalogs = False
    world.begin()
    world.tell("READY", *world.starting)
    assert world.phases == ["LOADING"]
    world.applies_catalogs = True
    world.settle()
    assert world.phases == ["SERVING"]


def test_the_old_revision_serves_until_the_new_one_is_ready_and_then_drains(world):
    world.load()
    (old,) = world.specs
    world.begin(files={"1/model.py": b"# changed"})
    assert world.phases == ["SERVING", "LOADING"]
    world.tell("READY", *world.starting)
    assert (world.phases, old in world.specs) == (["DRAINING", "SERVING"], True)
    assert len({revision.digest for revision in world.revisions}) == 2
    world.end(old)
    assert world.phases == ["SERVING"]


@pytest.mark.parametrize("auto_complete", [False, True])
@pytest.mark.parametrize("ending", ["no weights", "was killed by SIGKILL while it loaded", "cancelled"])
def test_a_load_that_fails_leaves_all_as_it_was(world, ending, auto_complete):
    world.load()
    before = world.revisions, set(world.specs)
    task = world.begin(instances(2), {"1/model.py": b"# changed"}, auto_complete=auto_complete)
    if ending == "cancelled":
        task.cancel()
        world.settle()
        assert task.cancelled()
    else:
        if ending == "no weights":
            world.tell("FAILED", world.starting[0], detail=ending)
        else:
            world.end(world.starting[0])
        with pytest.raises(ServingError, match=f"version 1 is at UNAVAILABLE state: .*{ending}"):
            task.result()
    assert (world.revisions, set(world.specs)) == before


def test_a_completed_config_that_breaks_a_rule_fails_the_load(world):
    task = world.begin(auto_complete=True)
    (inspector,) = world.starting
    completed = json.loads(world.specs[inspector]["config_to_complete"]) | {"max_batch_size": -1}
    world.tell("INSPECTED", inspector, detail=json.dumps(completed))
    with pytest.raises(ServingError, match="max_batch_size"):
        task.result()
    assert (world.revisions, world.specs) == ([], {})


def test_if_one_version_fails_none_is_served_and_those_that_loaded_stop_in_good_order(world):
    task = world.begin(ALL_VERSIONS, {"2/model.py": b""})
    first, second = world.starting
    world.tell("READY", first)
    world.tell("FAILED", second, detail="no weights")
    with pytest.raises(ServingError, match="version 2 "):
        task.result()
    assert (world.phases, list(world.specs)) == (["DRAINING"], [first])


def test_an_unchanged_version_keeps_its_revision_and_workers(world):
    world.load(ALL_VERSIONS)
    before = world.revisions
    world.begin(ALL_VERSIONS, auto_complete=True).result()
    assert world.revisions == before
    world.load(ALL_VERSIONS, {"2/model.py": b""})
    assert (world.revisions[:1], world.phases) == (before, ["SERVING", "SERVING"])
    world.load("", {"2/model.py": b""})
    assert (world.phases, len(world.specs)) == (["DRAINING", "SERVING"], 2)


def test_a_changed_instance_group_only_adds_and_retires_instances(world):
    def shown():
        (revision,) = world.revisions
        return revision.id, revision.config.instance_group[0].count, [each.retiring for each in revision.instances]

    world.load(instances(1))
    revision_id, (first,) = world.revisions[0].id, world.specs
    world.load(instances(3))
    assert shown() == (revision_id, 3, [False, False, False])
    world.load(instances(1))
    assert shown() == (revision_id, 1, [False, True, True])
    world.load(instances(2))  # a retiring instance may have been told to stop, so it is not taken back
    assert shown() == (revision_id, 2, [False, True, True, False])
    assert world.revisions[0].instances[0].worker_id == first


def test_instances_that_fail_to_join_leave_the_revision_as_it_was(world):
    world.load(instances(1))
    before = world.revisions
    task = world.begin(instances(3))
    world.tell("FAILED", world.starting[0], detail="no memory")
    with pytest.raises(ServingError, match="no memory"):
        task.result()
    assert (world.revisions, len(world.specs)) == (before, 1)


def test_an_instance_that_a_dead_control_left_half_added_does_not_count_as_loaded(world):
    world.load(instances(1))
    world.begin(instances(2))
    world.start_control()
    world.end(*world.starting)
    world.load(instances(2))
    assert [report.state for report in world.reports.values()] == [WorkerReport.STATE_READY] * 2


@pytest.mark.parametrize("stage", ["inspecting", "loading", "loaded"])
def test_a_load_ends_and_serves_nothing_when_the_server_stops(world, stage):
    world.applies_catalogs = False
    task = world.begin(auto_complete=stage == "inspecting")
    if stage == "loaded":
        world.tell("READY", *world.starting)
    world.applies_catalogs = True
    world.spawn(world.controller.stop())
    with pytest.raises(ServingError, match="the server is stopping"):
        task.result()
    assert "SERVING" not in world.phases


def test_an_ensemble_needs_its_steps_and_no_worker_and_follows_their_configs(world):
    with pytest.raises(ServingError, match="contains models that are not available"):
        world.load(ENSEMBLE, name="whole")
    for is_decoupled in (False, True):
        world.load(f"model_transaction_policy {{ decoupled: {is_decoupled} }}")
        world.begin(ENSEMBLE, name="whole", auto_complete=True).result()
        (whole,) = (revision for revision in world.revisions if revision.model == "whole")
        assert (whole.config.model_transaction_policy.decoupled, list(whole.instances)) == (is_decoupled, [])


@pytest.fixture
def cluster(tmp_path):
    with asyncio.Runner() as runner:
        yield World(tmp_path, runner, ray_address="made-up")


def settings(text):
    return {"trimaran.yaml": text.encode()}


def test_keys_that_only_control_reads_change_without_a_restart_and_others_do_not(world):
    world.load(files=settings("instances: 1"))
    (first,) = world.specs
    world.load(files=settings("instances: 2  # more\npinned: true\npool: elsewhere"))
    assert (world.counts, world.revisions[0].instances[0].worker_id) == ([2], first)
    assert json.loads(world.revisions[0].settings_json)["pinned"]
    world.load(files=settings("instances: 2\nthreads: 1"))
    assert world.phases == ["DRAINING", "SERVING"]


def test_a_load_waits_for_a_node_of_its_pool_and_says_so(cluster):
    cluster.set_nodes(node("a"))
    task = cluster.begin("instance_group {}", settings("pool: large"))
    (entry,) = build_index(cluster.controller.state, ["m"])
    assert (entry.state, entry.reason, cluster.specs) == ("LOADING", "it waits for a node of pool 'large'", {})
    cluster.set_nodes(node("a"), node("b", "large"))
    cluster.tell("READY", *cluster.starting)
    task.result()
    assert ([each.node for each in cluster.revisions[0].instances], cluster.controller.state.waiting) == (["b"], {})


@pytest.mark.parametrize("auto_complete", [False, True])
def test_a_load_goes_on_elsewhere_when_its_node_is_lost(cluster, auto_complete):
    cluster.set_nodes(node("a"), node("b"))
    task = cluster.begin(files=settings("instances: 1"), auto_complete=auto_complete)
    cluster.set_nodes(node("b"))
    (worker_id,) = cluster.starting
    if auto_complete:
        cluster.tell("INSPECTED", worker_id, detail=cluster.specs[worker_id]["config_to_complete"])
    cluster.tell("READY", worker_id)
    task.result()
    assert [each.node for each in cluster.revisions[0].instances] == ["b"]


@pytest.mark.parametrize("verdict", ["promote", "reject"])
def test_a_candidate_runs_beside_what_it_would_replace_until_the_verdict(world, verdict):
    async def admit(new, replaced):
        return bool(new and replaced)

    world.admit = admit
    world.load()
    world.load(files={"1/model.py": b"# changed"})
    world.start_control()
    world.load(instances(2), {"1/model.py": b"# changed"})
    assert (world.phases, world.counts) == (["SERVING", "CANDIDATE"], [1, 2])
    state = world.controller.state
    world.call(*(state.promote, "m") if verdict == "promote" else (state.drain, *state.candidates("m")))
    assert world.phases == (["DRAINING", "SERVING"] if verdict == "promote" else ["SERVING", "DRAINING"])


def test_a_refused_admission_leaves_the_old_revision_serving(world):
    async def admit(new, replaced):
        raise invalid("the probe failed")

    world.load()
    world.admit = admit
    with pytest.raises(ServingError, match="the probe failed"):
        world.load(files={"1/model.py": b"# changed"})
    assert world.phases == ["SERVING", "DRAINING"]


def test_the_catalog_tells_how_a_worker_died(world):
    world.load()
    (worker_id,) = world.specs
    world.end(worker_id)
    (revision,) = world.revisions
    assert [(each.worker_id, each.cause) for each in revision.deaths] == [(worker_id, "was killed by SIGKILL")]
    assert (revision.restarts, revision.crash_looping) == (1, False)
