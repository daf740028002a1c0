"""The models' files, and their workers' journals."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from load_tests.chaos.checker import STREAM_LENGTH
from load_tests.chaos.history import Model

SERVE_ALL = ("--model-control-mode=explicit", "--load-model=*")
INSTANCES = {Model.BATCHED: 2, Model.STREAM: 1, Model.SEQUENCE: 2, Model.ONCE: 1}

_TENSORS = """
input { name: "IN" data_type: TYPE_INT64 dims: -1 }
output { name: "OUT" data_type: TYPE_INT64 dims: -1 }
"""
_SCHEDULING = {
    Model.BATCHED: "dynamic_batching {}",
    Model.ONCE: "dynamic_batching {}",
    Model.STREAM: "dynamic_batching {} model_transaction_policy { decoupled: true }",
    Model.SEQUENCE: """sequence_batching {
        max_sequence_idle_microseconds: 60000000
        oldest { max_candidate_sequences: 4096 }
        state { input_name: "SUM" output_name: "NEW_SUM" data_type: TYPE_INT64 dims: 1 }
    }""",
    Model.ENSEMBLE: """platform: "ensemble" ensemble_scheduling {
        step { model_name: "batched" model_version: -1
               input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "half" } }
        step { model_name: "batched" model_version: -1
               input_map { key: "IN" value: "half" } output_map { key: "OUT" value: "OUT" } }
    }""",
}


def write_models(root: Path, journals: Path, *, batch_rows: int, work_s: float = 0, replay: bool = True) -> None:
    """`batch_rows` bounds the batches of `batched` and `once`. Their callers must overfill two for each instance."""
    parameters = {"work_s": work_s, "journals": journals, "stream_length": STREAM_LENGTH}
    for model in Model:
        (root / model / "1").mkdir(parents=True)
        max_batch_size = 64 if model in (Model.STREAM, Model.SEQUENCE) else batch_rows
        config = [f"max_batch_size: {max_batch_size}", _TENSORS, _SCHEDULING[model]]
        if model in INSTANCES:
            config += ['backend: "python" instance_group { kind: KIND_CPU }']
            config += [f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}' for k, v in parameters.items()]
            shutil.copy(Path(__file__).with_name("witness.py"), root / model / "1/model.py")
            replays = "replay: true\n" if replay and model in (Model.BATCHED, Model.STREAM) else ""
            (root / model / "trimaran.yaml").write_text(f"instances: {INSTANCES[model]}\n{replays}")
        (root / model / "config.pbtxt").write_text("\n".join(config))


def edit(root: Path, model: Model) -> None:
    """So that the next load replaces its workers."""
    with (root / model / "1/model.py").open("a") as source:
        source.write("# edited\n")


def count_runs(journals: Path, models: Iterable[Model] = INSTANCES) -> Counter[int]:
    return Counter(int(tag) for model in models for batch in _batches(journals, model) for tag in batch.split())


def count_full_batches(journals: Path, model: Model, batch_rows: int) -> int:
    """Those that had a request for each row."""
    return sum(len(batch.split()) == batch_rows for batch in _batches(journals, model))


def _batches(journals: Path, model: Model) -> Iterator[bytes]:
    return (line for journal in journals.glob(f"{model}.*") for line in journal.read_bytes().splitlines())


def running(journals: Path, model: Model, pid: int) -> set[int]:
    """The tags that this process is executing, if it is a worker of the model."""
    journal = journals / f"{model}.{pid}"
    return set(map(int, journal.read_bytes().rpartition(b"\n")[2].split())) if journal.exists() else set()
