"""The models under test: their repositories, and questions to which the right answers are known."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from load_tests.servers import BenchmarkError
from trimaran.cli.examples import write_examples
from trimaran.model.tensor import Array

_HERE = Path(__file__).parent
_PIPELINE_STEPS = ("add_sub_1", "add_sub_2", "add_sub_3")


@dataclass(frozen=True)
class Question:
    inputs: dict[str, Array]
    expected: dict[str, Array]


@dataclass(frozen=True)
class Model:
    name: str
    folders: tuple[str, ...]
    scaled_folders: tuple[str, ...]  # those whose instance count is swept
    questions: Callable[[Path], list[Question]]  # given the library


def write_library(library: Path, models: set[Model]) -> None:
    """Gather every model's files in one folder, from which the repositories are cut."""
    write_examples(library)
    shutil.copytree(_HERE / "model_files", library, dirs_exist_ok=True)
    for step in _PIPELINE_STEPS:
        shutil.copytree(library / ADD_SUB.name, library / step)
    shutil.copytree(library / IMAGE.name, library / LARGE.name)
    substitute(library / LARGE.name / "config.pbtxt", "3, 224, 224", "3, 1024, 1366")
    for model in models:
        if not (library / model.name).is_dir():
            raise BenchmarkError(f"'{model.name}' needs its weights; leave it out to run offline")


def write_repository(library: Path, repository: Path, model: Model, instances: int, *, for_triton: bool) -> None:
    """Both servers get the same files, except where `embed` makes up for Triton's lack of ONNX and of padding."""
    for folder in model.folders:
        shutil.copytree(library / folder, repository / folder)
    if for_triton and model is EMBED:
        shutil.copytree(library / "triton_encoder", repository / "embed_encoder", dirs_exist_ok=True)
        # Only equal lengths share a run there, so coarser lengths are faster.
        coarser = ' |= {"strategy": "BatchLongest", "pad_to_multiple_of": 8}'
        substitute(repository / "embed_tokenizer/1/model.py", r'\["strategy"\] = "BatchLongest"', coarser)
    for folder in model.scaled_folders:
        substitute(repository / folder / "config.pbtxt", r"\bcount: \d+", f"count: {instances}")


def substitute(file: Path, pattern: str, replacement: str) -> None:
    text, replaced = re.subn(pattern, replacement, file.read_text())
    if replaced != 1:
        raise BenchmarkError(f"{file} must match '{pattern}' once")
    file.write_text(text)


def _add_sub_questions(_: Path) -> list[Question]:
    a, b = np.random.default_rng(0).random((2, 1, 16), np.float32)
    return [Question({"INPUT0": a, "INPUT1": b}, {"OUTPUT0": a + b, "OUTPUT1": a - b})]


def _pipeline_questions(_: Path) -> list[Question]:
    a, b = np.random.default_rng(0).random((2, 1, 16), np.float32)
    return [Question({"INPUT0": a, "INPUT1": b}, {"OUTPUT0": 2 * (a + b), "OUTPUT1": 2 * (a - b)})]


def _token_questions(_: Path) -> list[Question]:
    return [Question({"FIRST": np.array([[100]], np.int32)}, {"TOKEN": np.arange(100, 132).reshape(32, 1)})]


def _image_questions(height: int, width: int, _: Path) -> list[Question]:
    image = np.random.default_rng(0).random((1, 3, height, width), np.float32)
    return [Question({"IMAGE": image}, {"MEANS": image.mean(axis=(2, 3))})]


def _simulated_questions(_: Path) -> list[Question]:
    return [Question({"X": x}, {"Y": 2 * x}) for x in np.random.default_rng(0).random((48, 1, 16), np.float32)]


def sentences() -> list[str]:
    return (_HERE / "sentences.txt").read_text(encoding="utf-8").splitlines()


@cache
def _embed_questions(library: Path) -> list[Question]:
    """The answers come from ONNX Runtime itself, one sentence at a time and with no padding."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # noqa: PLC0415 (it reads the variable above on import)
    from tokenizers import Tokenizer  # noqa: PLC0415

    tokenizer = Tokenizer.from_file(str(library / "embed_tokenizer/1/tokenizer.json"))
    tokenizer.no_padding()
    session = onnxruntime.InferenceSession(library / "embed_encoder/1/model.onnx")
    questions = []
    for sentence in sentences():
        ids = np.array([tokenizer.encode(sentence).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0].mean(axis=1)
        questions.append(Question({"TEXT": np.array([[sentence]], object)}, {"EMBEDDING": mean / np.linalg.norm(mean)}))
    return questions


ADD_SUB = Model("add_sub", ("add_sub",), ("add_sub",), _add_sub_questions)
IMAGE = Model("channel_means", ("channel_means",), ("channel_means",), partial(_image_questions, 224, 224))
LARGE = Model("large_means", ("large_means",), ("large_means",), partial(_image_questions, 1024, 1366))
PIPELINE = Model("pipeline", ("pipeline", *_PIPELINE_STEPS), _PIPELINE_STEPS, _pipeline_questions)
TOKENS = Model("tokens", ("tokens",), ("tokens",), _token_questions)
SIMULATED = Model("simulated_gpu", ("simulated_gpu",), ("simulated_gpu",), _simulated_questions)
EMBED = Model(
    "embed", ("embed", "embed_tokenizer", "embed_encoder", "embed_pooling"), ("embed_encoder",), _embed_questions
)
