"""Rollouts on a real controller, with made-up workers that do what each test says."""

import asyncio
import json
from itertools import count

import pytest

from trimaran.cluster.nodes import Node
from trimaran.control.controller import Controller, Follower
from trimaran.control.repository import ReadOptions, read_model
from trimaran.control.rollout import Rollout
from trimaran.control.snapshot import Snapshot
from trimaran.model.errors import ServingError
from trimaran.model.options import ServerOptions
from trimaran.wire.proto.control_pb2 import Report, Revision, WorkerReport

TENSORS = 'input { name: "x" data_type: TYPE_INT32 dims: 1 } output { name: "y" data_type: TYPE_INT32 dims: 1 }'
ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "m" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
ALL_VERSIONS = "version_policy { all {} }"


def instances(number):
    return f"instance_group {{ count: {number} kind: KIND_CPU }}"


class World:
    """The launcher and the scheduler. Each method returns once control has done all that it can."""

    def __init__(self, folder, runner):
        self.specs, self.reports = {}, {}  # of the workers that are alive
        self.applies_catalogs = True
        self._folder, self._runner, self._numbers = folder, runner, count()
        self.start_control()

    def start_control(self):
        self.controller = Controller(ServerOptions(run_dir=str(self._folder)), self)
        self._follower = Follower(Report.ROLE_SCHEDULER)
        self.controller.followers.add(self._follower)
        self._runner.run(self.controller.connect())
        self.settle()

    async def connect(self, on_exit, on_nodes_changed):
        self._on_exit, self.nodes = on_exit, {"local": Node(id="local", name="here", cpus=8)}

    def adopt(self, worker_ids):
        assert set(worker_ids) == set(self.specs)

    def start(self, worker_id, spec_json, node_id):
        self.specs[worker_id] = json.loads(spec_json)
        self.reports[worker_id] = WorkerReport(worker_id=worker_id)

    def kill(self, worker_id):
        del self.specs[worker_id], self.reports[worker_id]
        asyncio.get_running_loop().call_soon(self._on_exit, worker_id, "was killed by SIGKILL")

    def begin(self, config="", files=None, *, name="m", auto_complete=False):
        is_ensemble = config.startswith("platform")
        text = f"{TENSORS} {config}" + ("" if is_ensemble else ' backend: "python"')
        snapshot = Snapshot(self._folder / str(next(self._numbers)) / name)
        snapshot.write({"config.pbtxt": text.encode(), "1/model.py": b""} | (files or {}))
        options = ReadOptions(auto_complete=auto_complete)
        rollout = Rollout(self.controller, read_model(snapshot.folder, options), snapshot, options)
        return self.spawn(rollout.run())

    def load(self, *arguments, **options):
        task = self.begin(*arguments, **options)
        self.tell("READY", *self.starting)
        task.result()

    def spawn(self, coroutine):
        task = self._runner.get_loop().create_task(coroutine)
        self.settle()
        return task

    def tell(self, state, *worker_ids, detail=""):
        for worker_id in worker_ids:
            self.reports[worker_id] = WorkerReport(worker_id=worker_id, state=f"STATE_{state}", detail=detail)
        self.settle()

    def end(self, *worker_ids):
        for worker_id in worker_ids:
            self._runner.get_loop().call_soon(self.kill, worker_id)
        self.settle()

    def settle(self):
        async def turns():
            for _ in range(5):
                number = self.controller.catalog.number if self.applies_catalogs else 0
                report = Report(role=Report.ROLE_SCHEDULER, epoch=self.controller.state.epoch, number=number)
                report.workers.extend(self.reports.values())
                self.controller.hear(self._follower, report)
                for _ in range(3):
                    await asyncio.sleep(0)

        self._runner.run(turns())

    @property
    def starting(self):
        return [worker_id for worker_id, report in self.reports.items() if report.state == WorkerReport.STATE_STARTING]

    @property
    def revisions(self):
        return list(self.controller.catalog.revisions)

    @property
    def phases(self):
        return [Revision.Phase.Name(revision.phase).removeprefix("PHASE_") for revision in self.revisions]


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
