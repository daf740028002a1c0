"""Times how long control takes to load many models on many nodes, and to absorb one fault among them.

python -m load_tests.settling [--models 1000] [--nodes 100]

Control is real, with its saved state and its catalog. The nodes, workers and schedulers are made up and answer at once,
one worker at a time, so this is control's own cost and leaves out what followers spend on each catalog.
"""

import argparse
import asyncio
import logging
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from load_tests.report import print_table, verdict
from trimaran.cluster.launcher import OnExit
from trimaran.cluster.nodes import Node
from trimaran.control.controller import Controller, Follower
from trimaran.control.loading.update import ModelUpdate
from trimaran.control.storage.wanted import WantedState
from trimaran.host.nvml import Memory
from trimaran.model.options import MeshOptions, ServerOptions
from trimaran.repository.read import ReadOptions, read_model
from trimaran.repository.snapshot import Snapshot
from trimaran.wire.proto.control_pb2 import Report, WorkerReport

INSTANCES = 2
_PARALLEL_LOADS = 4
_SCHEDULERS = 4
_CONFIG = b"""backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: 1 } output { name: "y" data_type: TYPE_INT32 dims: 1 }"""

# Given the name of a stage, it measures the block.
Meter = Callable[[str], AbstractContextManager[object]]


async def _no_canary(_new: object, _replaced: object) -> bool:
    return False


class Simulation:
    """It is the controller's launcher, and speaks for the schedulers."""

    def __init__(self, folder: Path, models: int, nodes: int) -> None:
        self.nodes = {f"n{number}": Node(id=f"n{number}", name=f"node-{number}", cpus=16) for number in range(nodes)}
        self.workers: dict[str, str] = {}  # their nodes
        options = ServerOptions(run_dir=str(folder), ray_address="made-up", mesh=MeshOptions(control_address="made-up"))
        self.controller = Controller(options, self, WantedState(options))
        self._starting: deque[str] = deque()
        self._updates = deque(self._prepare(folder / "snapshots" / "m", models))

    async def run(self, meter: Meter) -> None:
        for number in range(_SCHEDULERS):
            report = Report(role=Report.ROLE_SCHEDULER, address=f"scheduler-{number}:8003")
            self.controller.receive_report(Follower(applied_number=sys.maxsize), report)
        await self.controller.connect()
        with meter("load all"):
            loads = asyncio.gather(*(self._load_some() for _ in range(_PARALLEL_LOADS)))
            await self._until_settled(loads.done)
            loads.result()
        with meter("a worker dies"):
            self.kill(next(iter(self.workers)))
            await self._until_settled()
        lost = [worker_id for worker_id, node_id in self.workers.items() if node_id == "n0"]
        with meter("a node is lost"):
            del self.nodes["n0"]
            self._on_nodes_changed()
            for worker_id in lost:
                self.kill(worker_id)
            await self._until_settled()

    async def unload_all(self) -> None:
        for model in list(self.controller.state.models()):
            self.controller.state.drain(*self.controller.state.live(model))
            for instance in self.controller.state.of(model)[0].all_instances:
                self.kill(instance.worker_id)
            await self._until_settled()

    def ready_by_model(self) -> Counter[str]:
        return Counter(revision.model for revision, instance in self.controller.state.instances() if instance.is_ready)

    async def connect(self, on_exit: OnExit, on_nodes_changed: Callable[[], None] = lambda: None) -> None:
        self._on_exit, self._on_nodes_changed = on_exit, on_nodes_changed

    def start(self, worker_id: str, spec_json: str, node_id: str = "") -> None:
        self.workers[worker_id] = node_id
        self._starting.append(worker_id)

    def adopt(self, worker_ids: Iterable[str]) -> None:
        """A fresh control has none."""

    def kill(self, worker_id: str) -> None:
        del self.workers[worker_id]
        self._on_exit(worker_id, "was killed by SIGKILL")

    async def gpu_memories(self, node_id: str) -> dict[int, Memory]:
        return {}

    def _prepare(self, folder: Path, models: int) -> Iterator[ModelUpdate]:
        """The models share their files, as reading a repository is not what is measured."""
        snapshot, options = Snapshot(folder), ReadOptions(auto_complete=False)
        snapshot.write({"config.pbtxt": _CONFIG, "1/model.py": b"", "trimaran.yaml": b"instances: %d" % INSTANCES})
        source = read_model(folder, options)
        return (
            ModelUpdate(self.controller, replace(source, name=f"m{each}"), snapshot, options) for each in range(models)
        )

    async def _load_some(self) -> None:
        while self._updates:
            await self._updates.popleft().run(_no_canary)

    async def _until_settled(self, is_done: Callable[[], bool] = lambda: True) -> None:
        while not is_done() or self._starting or self.controller.state.changed_models:
            if self._starting:
                report = WorkerReport(worker_id=self._starting.popleft(), state=WorkerReport.STATE_READY)
                self.controller.reconciler.note_report(report, time.monotonic())
            await asyncio.sleep(0)


def _time(models: int, nodes: int) -> dict[str, float]:
    durations_s = {}

    @contextmanager
    def meter(stage: str) -> Iterator[None]:
        started_s = time.perf_counter()
        yield
        durations_s[stage] = time.perf_counter() - started_s

    with tempfile.TemporaryDirectory() as folder:
        simulation = Simulation(Path(folder), models, nodes)
        asyncio.run(simulation.run(meter))
    if list(simulation.ready_by_model().values()) != [INSTANCES] * models:
        raise SystemExit("the models did not settle")
    return durations_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=100)
    arguments = parser.parse_args()
    if min(arguments.models, arguments.nodes) < 8:
        parser.error("give at least 8 models and 8 nodes, as a quarter of each is timed too")
    logging.disable()
    sizes = [(arguments.models // part, arguments.nodes // part) for part in (4, 2, 1)]
    results = [_time(*size) for size in sizes]
    rows = [
        [f"{models:,}", f"{nodes:,}", *(f"{1000 * each:,.1f} ms" for each in durations_s.values())]
        for (models, nodes), durations_s in zip(sizes, results, strict=True)
    ]
    print_table(["Models", "Nodes", *map(str.capitalize, results[0])], rows)
    ratio = results[-1]["load all"] / results[0]["load all"]
    print(verdict(f"4 times the size takes at most 6 times as long ({ratio:.1f})", ratio <= 6))


if __name__ == "__main__":
    main()
