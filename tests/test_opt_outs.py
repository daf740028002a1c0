"""Trimaran turns a library's telemetry off before it imports the library."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.opt_outs import OPT_OUTS, without_opt_outs
from tests.support.server import TIMEOUT_S, TRIMARAN, Server, wait_until

pytestmark = pytest.mark.slow

# Takes a library's place, so that nothing is sent when a test here fails.
STAND_IN = """
import json, os, pathlib
record = pathlib.Path(__file__).with_name(str(os.getpid()))
record.write_text(json.dumps(dict(os.environ)))
record.rename(record.with_name("environment.json"))
os._exit(0)
"""
HUB = ["HF_HUB_DISABLE_TELEMETRY"]
LLM = [*HUB, "DISABLE_SAFETENSORS_CONVERSION", "USE_HUB_KERNELS", "VLLM_NO_USAGE_STATS"]


def importing(module):
    return [sys.executable, "-c", f"import trimaran.{module}"]


def replace_library(library, folder):
    (folder / f"{library}.py").write_text(STAND_IN)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def assert_set_at_import(names, folder):
    environment = json.loads((folder / "environment.json").read_text())
    assert {name: environment.get(name) for name in names} == {name: OPT_OUTS[name] for name in names}


@pytest.mark.parametrize(
    ("command", "library", "names"),
    [
        pytest.param(importing("backends.onnx"), "onnxruntime", ["ORT_DISABLE_TELEMETRY"], id="onnx"),
        pytest.param(importing("backends.openvino"), "openvino", ["OPENVINO_TELEMETRY_OPTOUT"], id="openvino"),
        pytest.param(importing("backends.llm.backend"), "transformers", LLM, id="llm"),
        pytest.param([TRIMARAN, "examples", "models"], "huggingface_hub", HUB, id="examples"),
        pytest.param([TRIMARAN, "import", "owner/model", "models"], "huggingface_hub", HUB, id="import"),
    ],
)
def test_a_backend_or_a_command_opts_out(command, library, names, tmp_path):
    environment = without_opt_outs() | replace_library(library, tmp_path)
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=TIMEOUT_S, check=True)
    assert_set_at_import(names, tmp_path)


def test_a_server_inherits_no_opt_out_and_sets_those_of_ray(tmp_path):
    (tmp_path / "models").mkdir()
    server = Server(tmp_path / "models", "--launcher=ray", env=replace_library("ray", tmp_path)).start()
    try:
        wait_until((tmp_path / "environment.json").exists)
        assert OPT_OUTS.keys().isdisjoint(psutil.Process(server.process.pid).environ())
    finally:
        server.close()
    assert_set_at_import(["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], tmp_path)
