"""Lays out the contract's models: each form as its maker saved it, and spoilt in each way."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np

from tests.backends.contract.standard import ROWS
from trimaran.model.datatypes import datatype_of, to_config_name
from trimaran.repository.config.backends import backends_by_filename

_ROOT = Path(__file__).parents[3]

# A batch goes only when it is full, so that what shares a batch does not depend on timing.
_BATCHING = "dynamic_batching { max_queue_delay_microseconds: 600000000 }"


def _truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def _replace_with_an_array(path):
    with path.open("wb") as file:
        np.save(file, np.arange(500.0))


DAMAGE = {"missing": Path.unlink, "truncated": _truncate, "foreign": _replace_with_an_array}


class Made:
    """What the makers of some forms have made."""

    def __init__(self, folder, forms):
        self._folder = folder
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self._make, dict.fromkeys(form.backend for form in forms)))

    def _make(self, backend):
        command = [sys.executable, "-m", "tests.backends.contract.make", backend, self._folder]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr

    def cases(self, form):
        """Pairs of a batch and the framework's answer to it."""
        answers = pickle.loads((self._folder / f"{form.name}.answers").read_bytes())
        return list(zip(form.samples(form), answers, strict=True))

    def add(self, repository, form, fault=None, kind="CPU"):
        """A fault is a key of DAMAGE, or "disagreeing". The model is then named FORM_FAULT."""
        folder = repository / (f"{form.name}_{fault}" if fault else form.name)
        shutil.copytree(self._folder / form.name, folder)
        if fault in DAMAGE:
            DAMAGE[fault](folder / "1" / form.file)
        lines = [form.config, _BATCHING, f"instance_group {{ count: 1 kind: KIND_{kind} }}"]
        if fault or backends_by_filename().get(Path(form.file).parts[0]) != form.backend:
            lines.append(f'backend: "{form.backend}"')  # otherwise the file's name must be enough
        inputs, outputs = self.cases(form)[0]
        if not form.completes:
            lines += [f"max_batch_size: {ROWS}", *declare("input", inputs)]
        if fault == "disagreeing":
            first = next(iter(outputs))
            lines += declare("output", {first: outputs[first].astype(np.int8)})
        elif not form.completes:
            lines += declare("output", outputs)
        (folder / "config.pbtxt").write_text("\n".join(lines))


def add_chain(repository, name, forms, inputs):
    """An ensemble in which each standard model's MIX is the next one's A. The last is RESULT."""
    lines = [f'platform: "ensemble" max_batch_size: {ROWS}', *declare("input", inputs)]
    lines += [*declare("output", {"RESULT": inputs["A"]}), "ensemble_scheduling {"]
    links = ["A", *(f"from_{form.name}" for form in forms[:-1]), "RESULT"]
    for form, (source, target) in zip(forms, pairwise(links), strict=True):
        lines.append(f'step {{ model_name: "{form.name}" model_version: -1')
        for key in form.samples(form)[0]:
            lines.append(f'input_map {{ key: "{key}" value: "{source if key == "A" else key}" }}')
        lines.append(f'output_map {{ key: "MIX" value: "{target}" }} }}')
    (repository / name).mkdir()
    (repository / name / "config.pbtxt").write_text("\n".join([*lines, "}"]))


def declare(role, arrays):
    """Lines of a config. A size is left open unless it is one that the standard model fixes."""
    return [
        f'{role} {{ name: "{name}" data_type: {to_config_name(datatype_of(array.dtype))} dims: {dims(name, array)} }}'
        for name, array in arrays.items()
    ]


def dims(name, array):
    is_fixed = name.startswith(("IN_", "OUT_", "ROWS", "output__"))
    return [size if is_fixed else -1 for size in array.shape[1:]] or [1]  # a forest's one value for each row
