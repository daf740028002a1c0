"""A real controller, with made-up workers that do what each test says."""

import asyncio
import json
from itertools import count

from trimaran.cluster.nodes import Node
from trimaran.control.controller import Controller, Follower
from trimaran.control.loading.update import ModelUpdate
from trimaran.control.resize import scale
from trimaran.control.storage.wanted import WantedState
from trimaran.model.options import ServerOptions
from trimaran.repository.read import ReadOptions, read_model
from trimaran.repository.snapshot import Snapshot
from trimaran.wire.proto.control_pb2 import Report, Revision, WorkerReport

TENSORS = 'input { name: "x" data_type: TYPE_INT32 dims: 1 } output { name: "y" data_type: TYPE_INT32 dims: 1 }'
ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "m" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
ALL_VERSIONS = "version_policy { all {} }"


def instances(number):
    return f"instance_group {{ count: {number} kind: KIND_CPU }}"


async def no_canary(new, replaced):
    return False


class World:
    """The launcher and the scheduler. Each method returns once control has done all that it can."""

    def __init__(self, folder, runner, ray_address="", **options):
        self.nodes = {} if ray_address else {"local": Node(id="local", name="here", cpus=8)}
        self._options = ServerOptions(run_dir=str(folder), ray_address=ray_address, **options)
        self.specs, self.reports = {}, {}  # of the workers that are alive
        self.applies_catalogs = True
        self.admit = no_canary
        self._folder, self._runner, self._numbers = folder, runner, count()
        self.start_control()

    def start_control(self):
        self.controller = Controller(self._options, self, WantedState(self._options))
        self._follower = Follower()
        self._runner.run(self.controller.connect())
        self.settle()

    async def connect(self, on_exit, on_nodes_changed):
        self._on_exit, self._on_nodes_changed = on_exit, on_nodes_changed

    def set_nodes(self, *nodes):
        self.nodes = {node.id: node for node in nodes}
        self._runner.get_loop().call_soon(self._on_nodes_changed)
        self.settle()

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
        update = ModelUpdate(self.controller, read_model(snapshot.folder, options), snapshot, options)
        return self.spawn(update.run(self.admit))

    def load(self, *arguments, **options):
        task = self.begin(*arguments, **options)
        self.tell("READY", *self.starting)
        task.result()

    def scale(self, total, model="m"):
        task = self.spawn(scale(self.controller, model, total))
        self.tell("READY", *self.starting)
        task.result()

    def call(self, function, *arguments):
        self._runner.get_loop().call_soon(function, *arguments)
        self.settle()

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
                report.address = "made-up"
                self.controller.receive_report(self._follower, report)
                for _ in range(3):
                    await asyncio.sleep(0)

        self._runner.run(turns())

    @property
    def starting(self):
        return [worker_id for worker_id, report in self.reports.items() if report.state == WorkerReport.STATE_STARTING]

    @property
    def revisions(self):
        return list(self.controller.catalog.build().revisions)

    @property
    def counts(self):
        """Of each revision's instances that stay."""
        return [sum(not each.retiring for each in revision.instances) for revision in self.revisions]

    @property
    def phases(self):
        return [Revision.Phase.Name(revision.phase).removeprefix("PHASE_") for revision in self.revisions]
