"""The fake TensorRT has nothing that the real one lacks, in versions 10 and 11.

The lean runtime imports without a GPU, but making a `Runtime` would end the process, so this only reads.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from enum import Enum
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.fake_gpu import imported_as
from tests.support.fake_gpu.site import tensorrt as fake
from trimaran.backends.tensorrt.diagnosis import ADVICE

pytestmark = pytest.mark.slow

# Where scripts/install-tensorrt-bindings puts them.
BINDINGS = Path(os.environ.get("PEERS") or "~/.cache/trimaran/peers").expanduser() / "tensorrt"
# The lean runtime lacks these, and the full one does not import here: their names are looked for in its bindings.
ONLY_IN_FULL = ("TensorFormat", "init_libnvinfer_plugins")

DESCRIBE = """
import json, tensorrt_lean_bindings as real
def describe(owner):
    members = {name: getattr(owner, name) for name in dir(owner)}
    described = {name: int(it) if type(it) is owner else str(it.__doc__) for name, it in members.items()}
    return described | {"": owner.__doc__}
classes = {name: it for name, it in vars(real).items() if isinstance(it, type)} | {"Severity": real.ILogger.Severity}
print(json.dumps({name: describe(it) for name, it in classes.items()}))
"""


@pytest.fixture(scope="module", params=["10", "11"])
def folder(request):
    if not (BINDINGS / request.param).is_dir():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"TensorRT's bindings are not in {BINDINGS}: run scripts/install-tensorrt-bindings")
    return BINDINGS / request.param


@pytest.fixture(scope="module")
def real(folder):
    """Class -> member -> its docstring, or an enum's value."""
    return json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE], cwd=folder))


def public(owner):
    return {name: member for name, member in vars(owner).items() if not name.startswith("_")}


def fake_classes():
    found = {name: member for name, member in public(fake).items() if isinstance(member, type)}
    found |= {"Severity": fake.ILogger.Severity}
    return {
        name: it for name, it in found.items() if it.__module__.startswith(fake.__name__) and name not in ONLY_IN_FULL
    }


def overloads(docstring, name):
    """The parameter names in each of pybind11's signatures."""
    return [
        re.findall(r"(?:^|, )(\w+): ", signature) for signature in re.findall(rf"\b{name}\((self: .*)\) ->", docstring)
    ]


def test_every_class_member_and_signature_is_real(real):
    assert len(fake_classes()) > 10
    for class_name, ours in fake_classes().items():
        theirs = real[class_name]
        if issubclass(ours, Enum):
            assert {member.name: member.value for member in ours}.items() <= theirs.items()
            assert "name" in theirs
            continue
        for name, member in public(ours).items():
            assert name in theirs, f"{class_name}.{name}"
            if inspect.isfunction(member):
                assert list(inspect.signature(member).parameters) in overloads(theirs[name], name), name


def test_the_allocator_has_the_documented_callbacks(real):
    with imported_as("tensorrt", fake):
        allocator = import_module("trimaran.backends.tensorrt.context")._Allocator
    documented = dict(re.findall(r"def ([a-z]\w+)\((.*)\):", real["IOutputAllocator"][""]))
    assert {name: ", ".join(inspect.signature(it).parameters) for name, it in public(allocator).items()} == documented


def test_the_other_names_are_in_the_full_bindings(folder):
    library = (folder / "tensorrt_bindings" / "tensorrt.so").read_bytes()
    functions = [name for name, it in public(fake).items() if inspect.isfunction(it) and it.__module__ == fake.__name__]
    for name in (*ONLY_IN_FULL, *functions, *fake.TensorFormat.__members__):
        assert f"{name}\0".encode() in library, name


def test_the_library_logs_the_phrases_that_we_look_for(folder):
    library = next(folder.glob("tensorrt_lean_libs/libnvinfer_lean.so.*")).read_bytes()
    assert [phrase for phrase in (*ADVICE, *fake._MESSAGES.values()) if phrase.encode() not in library] == []
