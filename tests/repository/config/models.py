"""Writes model folders, and reads them as the server does."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from trimaran.model.errors import ServingError
from trimaran.repository.read import ReadOptions, finalize_config, finalize_settings, read_labels, read_model

MODEL_PY = "class TritonPythonModel:\n    def execute(self, requests): ...\n"
PYTHON = 'backend: "python" '
X = 'input { name: "X" data_type: TYPE_FP32 dims: [4] } '
Y = 'output { name: "Y" data_type: TYPE_FP32 dims: [4] } '
PLAIN = PYTHON + X + Y
BATCHED = PLAIN + "max_batch_size: 8 "


def write(folder, files):
    """A value is text, bytes, or None for a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir(exist_ok=True)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def python_model(folder, config=PLAIN, files=()):
    return write(folder, {"config.pbtxt": config, "1/model.py": MODEL_PY} | dict(files))


def step(model, reads, writes, version="model_version: -1"):
    """`reads` and `writes` are like "X=a Z=b", with the model's name for each tensor first. @ may mark one."""
    maps = [
        re.sub(r"(@?)(\w+)=(\w+)", rf'{role}_map {{ \1key: "\2" value: "\3" }}', pairs)
        for role, pairs in (("input", reads), ("output", writes))
    ]
    name = f'{"@" * model.startswith("@")}model_name: "{model.lstrip("@")}"'
    return f"step {{ {name} {version} {' '.join(maps)} }} "


def ensemble(*steps, head=X + Y):
    return f'platform: "ensemble" {head} ensemble_scheduling {{ {"".join(steps)} }}'


def spread(config):
    """Puts each field on a line of its own. Returns the text, and ":LINE" for the one marked with @, if any."""
    before, mark, after = re.sub(r" +(?=@?\w+(:| [{\[]))", "\n", config).partition("@")
    return before + after, f":{before.count(chr(10)) + 1}" if mark else ""


class Loaded(NamedTuple):
    config: object
    versions: list
    settings: object
    labels: dict
    warnings: list


def load(folder, **options):
    """For a backend that adds nothing to the config. Messages name the files from the repository down."""
    options = ReadOptions(**options)
    source = read_model(folder, options, shown_as=Path(folder.name))
    config = finalize_config(source, source.config, options)
    settings = finalize_settings(source, config)
    return Loaded(config, source.versions, settings, read_labels(folder, config), source.warnings)


def refusal(folder, **options):
    with pytest.raises(ServingError) as caught:
        load(folder, **options)
    return caught.value.message


def assert_says(message, place, *parts):
    """The message is one line that opens with FILE:LINE: FIELD, and has the parts in order."""
    assert re.fullmatch(".*".join(map(re.escape, (f"{place}: ", *parts, ""))), message), message
