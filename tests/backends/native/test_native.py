import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.backends.contract.client import Client, assert_same
from tests.backends.native.compiler import compile_model
from tests.support.server import Server, wait_until
from trimaran.backends import native_include_dir
from trimaran.backends.native import abi
from trimaran.model.datatypes import TYPE_NUMBERS, to_config_name
from trimaran.wire.proto.model_config_pb2 import DataType

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "docs/examples/softmax"
FAULTY = Path(__file__).with_name("faulty.c")
HEADER = (native_include_dir() / "trimaran.h").read_text()
FAULTY_CONFIG = """
input [{ name: "FAULT" data_type: TYPE_INT32 dims: 1 }, { name: "EXTRA" data_type: TYPE_FP32 dims: 2 optional: true }]
output [{ name: "TEXT" data_type: TYPE_STRING dims: 1 }, { name: "ECHO" data_type: TYPE_INT32 dims: 1 }]
instance_group { kind: KIND_CPU }
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name in ("softmax", "frozen"):
        shutil.copytree(EXAMPLE, repository / name)
        compile_model(EXAMPLE / "softmax.c", repository / name / "1", "-std=c99")
    config = repository / "frozen/config.pbtxt"
    config.write_text(config.read_text().replace('"2"', '"0"'))

    later = tmp_path_factory.mktemp("later")
    (later / "trimaran.h").write_text(HEADER.replace("ABI_VERSION 1", "ABI_VERSION 2"))
    (later / "unrelated.c").write_text("int answer(void) { return 42; }")
    compile_model(later / "unrelated.c", repository / "unrelated/1")
    compile_model(FAULTY, repository / "later/1", f"-I{later}")
    compile_model(FAULTY, repository / "unfinished/1", "-DWITHOUT_DESTROY")
    compile_model(FAULTY, repository / "faulty/1")
    compile_model(FAULTY, repository / "in_cpp/1", compiler="c++")
    for name in ("unrelated", "later", "unfinished", "faulty", "in_cpp"):
        (repository / name / "config.pbtxt").write_text(FAULTY_CONFIG)
    (repository / "faulty/trimaran.yaml").write_text("threads: 3")
    return repository


@pytest.fixture(scope="module")
def farewell(tmp_path_factory):
    return tmp_path_factory.mktemp("destroyed") / "farewell"


@pytest.fixture(scope="module")
def client(repository, farewell):
    flags = "--model-control-mode=explicit", "--load-model=softmax", "--load-model=faulty"
    option = f"--backend-config=native,farewell={farewell}"
    with Server(repository, *flags, option) as server, Client(server.grpc_url) as client:
        yield client


def provoke(client, fault, model="faulty", **inputs):
    return client.run(model, {"FAULT": np.array([fault], np.int32), **inputs})


def test_the_example_computes_a_softmax(client):
    for shape in ((2, 3), (64, 1000), (1, 1)):
        scores = np.random.default_rng(0).standard_normal(shape, np.float32)
        odds = np.exp(scores / 2)
        assert_same(client.run("softmax", {"SCORES": scores}), {"PROBABILITIES": odds / odds.sum(1, keepdims=True)})
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*a row needs at least one score"):
        client.run("softmax", {"SCORES": np.zeros((1, 0), np.float32)})


def test_a_library_learns_its_setup_and_which_inputs_were_sent(client):
    extra_rank, *setup, config = json.loads(provoke(client, 0)["TEXT"][0])
    assert (extra_rank, setup) == (-1, ["faulty", "faulty_0_0", 3, -1])
    assert config["backend"] == "native"
    assert json.loads(provoke(client, 0, EXTRA=np.zeros(2, np.float32))["TEXT"][0])[0] == 1


def test_a_library_in_cpp_serves_and_is_destroyed_with_its_state(client, farewell):
    client.load_model("in_cpp")
    assert provoke(client, 0, "in_cpp")["ECHO"].tolist() == [0]
    client.unload_model("in_cpp")
    assert Path(wait_until(lambda: farewell.exists() and farewell.read_text())).name == "1"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("later", r"built for version 2 of the native interface, and this server has version 1: compile it again"),
        ("unfinished", r"does not export trimaran_destroy"),
        ("unrelated", r"does not export trimaran_abi_version: include trimaran\.h"),
        ("frozen", r"trimaran_create failed: temperature must be a number above 0"),
    ],
)
def test_a_library_that_cannot_be_used_fails_alone(client, model, cause):
    with pytest.raises(InferenceServerException, match=cause):
        client.load_model(model)
    assert provoke(client, 0)["ECHO"].tolist() == [0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (1, r"output 'TEXT' of model 'faulty' was not set"),
        (2, r"'ECHO'.* has 4 bytes, which are not .*INT32.* \[1000000\]"),
        (3, r"'ECHO'.* has shape \[-1\]"),
        (4, r"'ECHO'.* has rank 99"),
        (5, r"'ECHO'.* has no data"),
        (6, r"'TEXT'.* are not .*BYTES.* \[1\]"),
        (7, r"'TEXT'.* are not .*BYTES.* \[2\]"),
        (9, r"INTERNAL.*model 'faulty' failed: \\xff\\xff"),
        (8, r"returned status 42 and gave no cause"),
    ],
)
def test_a_faulty_run_gives_the_cause_and_the_model_serves_on(client, fault, cause):
    assert provoke(client, 0)["ECHO"].tolist() == [0]  # and leaves nothing behind that could pass for an answer
    with pytest.raises(InferenceServerException, match=cause):
        provoke(client, fault)


@pytest.mark.parametrize(("fault", "cause"), [(10, "the heap is damaged"), (11, "faulty")])
def test_an_instance_that_breaks_or_dies_is_replaced(client, fault, cause):
    def serves():
        try:
            return provoke(client, 0)["ECHO"].tolist() == [0]
        except InferenceServerException:
            return False

    with pytest.raises(InferenceServerException, match=cause):
        provoke(client, fault)
    wait_until(serves)


def test_the_header_and_its_python_twin_agree():
    constants = {name: int(value) for name, value in re.findall(r"TRIMARAN_(\w+) (?:= )?(\d+)\b", HEADER)}
    names = "ABI_VERSION", "MAX_RANK", "ERROR_BYTES", "OK", "INVALID", "FAILED", "BROKEN"
    assert constants == {name: getattr(abi, name) for name in names} | TYPE_NUMBERS
    assert {name: DataType.Value(to_config_name(name)) for name in TYPE_NUMBERS} == TYPE_NUMBERS


def test_the_wheel_ships_the_header(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.read("trimaran/backends/native/include/trimaran.h").decode() == HEADER
