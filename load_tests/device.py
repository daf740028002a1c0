"""The share of the time that Trimaran keeps a simulated device busy, when its queue is full."""

import math
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import product
from pathlib import Path

import numpy as np

from load_tests import device_backend, h2load
from load_tests.calls import checked_call
from load_tests.models import Model, Question, Shape, timed_questions
from load_tests.report import print_table, progress, verdict
from load_tests.servers import BenchmarkError, Server, serving, trimaran_command
from trimaran.model.tensor import Array

BATCH_ROWS = 8
IN_FLIGHT = 4 * BATCH_ROWS
GOAL = 0.95

_HERE = Path(__file__).parent
_WHOLE_ARRAY = "simulated_device"
_KINDS = {_WHOLE_ARRAY: "Whole-array backend", "python": "Python model"}
_METHOD = f"""
One instance takes batches of up to {BATCH_ROWS}, with {IN_FLIGHT} requests in flight.
Each has one row, so that every batch can be full, and half have ids.
Busy is the time inside the model's sleep over the wall time, without a run's first and last tenth of batches.
A sleep that ends late counts as busy, so the table gives its mean length. Only the backend's requests can be replayed.
"""


@dataclass(frozen=True)
class Subject:
    backend: str
    row_shape: Shape
    sleep_ms: int

    @property
    def name(self) -> str:
        return f"{self.backend}_{self.sleep_ms}ms"

    def __str__(self) -> str:
        row_bytes = 4 * math.prod(self.row_shape)
        size = f"{row_bytes} B" if row_bytes < 1000 else f"{row_bytes // 1000} KB"
        return f"{_KINDS[self.backend]}, {self.sleep_ms} ms, {size} rows"

    def questions(self, _: Path) -> list[Question]:
        x = np.random.default_rng(0).random((1, *self.row_shape), np.float32)
        return [Question({"X": x}, {"Y": device_backend.answer(x)})]


SUBJECTS = [Subject(backend, *load) for backend in _KINDS for load in (((16,), 1), ((3, 224, 224), 8))]


@dataclass(frozen=True)
class Use:
    busy_share: float
    batch_rows: float
    sleep_us: float
    gap_us: float  # between batches


def steady_use(batches: Array, from_s: float, to_s: float) -> Use:
    """Means over the middle of a run, from a journal. Each batch counts with the gap that follows it."""
    batches = batches[(from_s <= batches[:, 0]) & (batches[:, 1] <= to_s)]
    edge = len(batches) // 10
    if not edge:
        raise BenchmarkError(f"a run of {len(batches)} batches has no steady part; give a longer --duration")
    start_s, end_s, rows = batches[edge:-edge].T
    period_s, sleep_s = (batches[-edge, 0] - start_s[0]) / len(rows), (end_s - start_s).mean()
    return Use(sleep_s / period_s, rows.mean(), 1e6 * sleep_s, 1e6 * (period_s - sleep_s))


def measure_use(
    launcher: str, subjects: Sequence[Subject], protocols: Sequence[str], duration_s: float, rounds: int
) -> dict[tuple[Subject, str], list[Use]]:
    """By subject and protocol, one for each round."""
    with tempfile.TemporaryDirectory() as scratch:
        repository, journals = Path(scratch, "models"), {each: Path(scratch, f"{each.name}.npy") for each in subjects}
        for subject in subjects:
            _write_model(repository / subject.name, subject, journals[subject])
        runs_s = defaultdict(list)
        with serving(trimaran_command(launcher), repository, variables=_offer_backend(Path(scratch))) as server:
            for _, subject, protocol in product(range(rounds), subjects, protocols):
                progress(f"  {subject}, {protocol}")
                runs_s[subject, protocol].append(_load(server, subject, protocol, duration_s))
        if not all(journal.exists() for journal in journals.values()):
            raise BenchmarkError("a simulated device wrote no journal, so its model did not stop in good order")
        return {key: [steady_use(np.load(journals[key[0]]), *run_s) for run_s in runs_s[key]] for key in runs_s}


def report_use(launcher: str, protocols: Sequence[str], duration_s: float, rounds: int) -> None:
    rows = []
    for (subject, protocol), uses in measure_use(launcher, SUBJECTS, protocols, duration_s, rounds).items():
        use = Use(*map(statistics.median, zip(*map(astuple, uses), strict=True)))
        shares = [each.busy_share for each in uses]
        rows.append(
            [
                f"{subject}, {protocol}",
                f"{use.busy_share:.1%} ({min(shares):.1%} to {max(shares):.1%})",
                verdict(f"{GOAL:.0%}", use.busy_share >= GOAL),
                f"{use.batch_rows:.2f}",
                f"{use.sleep_us:,.0f}",
                f"{use.gap_us:,.0f}",
            ]
        )
    print(f"\nA simulated device on Trimaran ({launcher}): medians of {rounds} rounds of about {duration_s:g} s")
    print_table(["Workload", "Busy (range)", "Goal", "Mean batch", "Sleep µs", "Gap µs"], rows)
    print(_METHOD, end="")


def _load(server: Server, subject: Subject, protocol: str, duration_s: float) -> tuple[float, float]:
    """When the timed run began and ended. The model is on this host, so it reads the same clock."""
    questions = timed_questions(Model(subject.name, (), (), subject.questions), _HERE, IN_FLIGHT)
    calls = [checked_call(server, protocol, subject.name, question) for question in questions]
    h2load.run(server, subject.name, calls, IN_FLIGHT, 4 * IN_FLIGHT)  # to warm up
    from_s = time.monotonic()
    h2load.run(server, subject.name, calls, IN_FLIGHT, math.ceil(BATCH_ROWS * 1000 * duration_s / subject.sleep_ms))
    return from_s, time.monotonic()


def _write_model(folder: Path, subject: Subject, journal: Path) -> None:
    shutil.copytree(_HERE / "model_files/device", folder)
    (folder / "config.pbtxt").write_text(f"""
        backend: "{subject.backend}"
        max_batch_size: {BATCH_ROWS}
        input {{ name: "X" data_type: TYPE_FP32 dims: {list(subject.row_shape)} }}
        output {{ name: "Y" data_type: TYPE_FP32 dims: {device_backend.ANSWER_VALUES} }}
        dynamic_batching {{}}
        instance_group {{ count: 1 kind: KIND_CPU }}
        parameters {{ key: "sleep_s" value {{ string_value: "{subject.sleep_ms / 1000}" }} }}
        parameters {{ key: "journal" value {{ string_value: "{journal}" }} }}
    """)


def _offer_backend(folder: Path) -> dict[str, str]:
    """The variables under which a server finds the backend's entry point, with nothing installed."""
    metadata = folder / f"{_WHOLE_ARRAY}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_WHOLE_ARRAY}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[trimaran.backends]\n{_WHOLE_ARRAY} = {device_backend.__name__}:SPEC\n"
    )
    paths = [os.environ.get("PYTHONPATH"), str(folder), str(_HERE.parent)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
