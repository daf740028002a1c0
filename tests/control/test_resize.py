"""Scaling on a real controller, with made-up workers."""

import asyncio

import pytest

from tests.control.made_up_cluster import node
from tests.control.world import ENSEMBLE, World, instances
from trimaran.control.resize import scale, wait_for_nodes
from trimaran.model.errors import ServingError

CHANGED = {"1/model.py": b"# changed"}


@pytest.fixture
def world(tmp_path):
    with asyncio.Runner() as runner:
        world = World(tmp_path, runner, ray_address="made-up")
        world.set_nodes(node("a"))
        world.load(instances(1))
        yield world


def test_instances_start_together_in_the_same_revision_and_drain_before_they_stop(world):
    revision_id = world.revisions[0].id
    task = world.spawn(scale(world.controller, "m", 4))
    assert (len(world.starting), task.done()) == (3, False)
    world.tell("READY", *world.starting)
    task.result()
    world.scale(1)
    assert ([each.id for each in world.revisions], world.counts, len(world.specs)) == ([revision_id], [1], 4)


def test_a_total_outlives_a_reload_and_a_restart_but_not_an_unload(world):
    world.scale(3)
    world.start_control()
    world.load(instances(2), CHANGED)
    assert world.counts[-1] == 3
    world.scale(None)
    assert world.counts[-1] == 2
    world.scale(3)
    world.call(world.controller.state.unload, "m", "m")
    world.load(instances(1))
    assert world.counts[-1] == 1


def test_at_zero_and_while_it_wakes_a_model_is_ready(world):
    def shown():
        return world.phases, world.revisions[0].unready_reason, world.revisions[0].failing

    world.scale(0)
    world.end(*world.specs)
    assert shown() == (["SERVING"], "", False)
    task = world.spawn(scale(world.controller, "m", 1))
    assert shown() == (["SERVING"], "", False)
    world.tell("READY", *world.starting)
    assert (task.result(), world.counts) == (None, [1])


def test_a_reload_at_zero_proves_itself_on_one_instance(world):
    world.scale(0)
    world.end(*world.specs)
    task = world.begin(instances(3), CHANGED)
    (worker_id,) = world.starting
    world.tell("READY", worker_id)
    assert (task.result(), world.phases, world.counts) == (None, ["SERVING"], [0])


@pytest.mark.parametrize("ending", ["fails", "control restarts"])
def test_a_scale_up_that_does_not_end_well_leaves_what_served(world, ending):
    (first,) = world.specs
    task = world.spawn(scale(world.controller, "m", 3))
    loaded, other = world.starting
    world.tell("READY", loaded)
    if ending == "fails":
        world.tell("FAILED", other, detail="no memory")
        with pytest.raises(ServingError, match="no memory"):
            task.result()
    else:
        world.start_control()
    staying = [each.worker_id for each in world.revisions[0].instances if not each.retiring]
    assert (staying, world.controller.state.totals) == ([first], {})


def test_calls_at_the_same_moment_take_turns(world):
    up, down = (world.spawn(scale(world.controller, "m", total)) for total in (3, 2))
    world.tell("READY", *world.starting)
    assert (up.result(), down.result(), world.counts) == (None, None, [2])


def test_scaling_does_not_wait_for_a_reload_and_holds_for_its_revision_too(world):
    reload = world.begin(instances(1), CHANGED)
    slow = world.starting
    task = world.spawn(scale(world.controller, "m", 2))
    world.tell("READY", *set(world.starting).difference(slow))
    assert (task.result(), reload.done()) == (None, False)
    world.tell("READY", *slow)
    assert (world.phases, world.counts[-1]) == (["DRAINING", "SERVING"], 2)


def test_waking_waits_for_a_node_but_not_for_ever(world):
    world.scale(0)
    world.end(*world.specs)
    world.set_nodes()
    patient, hasty = (world.spawn(wait_for_nodes(world.controller, "m", 1, timeout_s)) for timeout_s in (3600, 0))
    assert (patient.done(), hasty.result()) == (False, None)
    world.set_nodes(node("b"))
    assert patient.result() is None


def test_what_cannot_be_scaled(world):
    world.load(ENSEMBLE, name="whole")
    for model, total, phrase in [("other", 2, "is not loaded"), ("whole", 2, "an ensemble"), ("m", 10**9, "too many")]:
        with pytest.raises(ServingError, match=phrase):
            world.scale(total, model)
    world.set_nodes()
    with pytest.raises(ServingError, match="needs a node, and there is none"):
        world.scale(2)
