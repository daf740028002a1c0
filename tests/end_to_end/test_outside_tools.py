"""NVIDIA's perf_analyzer and grpcurl, which share no code with the Python clients."""

import csv
import json
import re
import shutil
import subprocess
from array import array
from base64 import b64decode
from pathlib import Path

import pytest

from tests.support.server import TIMEOUT_S, Server, peer

ADD_SUB = Path(__file__).parents[2] / "model_repository/add_sub"
SERVICE = "inference.GRPCInferenceService"
WINDOW_REQUESTS = 200
# Not --request-count: on a busy machine perf_analyzer may get every answer and still wait for that count forever.
WINDOWS = f"--measurement-mode=count_windows --measurement-request-count={WINDOW_REQUESTS} --stability-percentage=999"


@pytest.fixture(scope="module", params=["ngh2", "grpcio"])
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("add_sub")
    shutil.copytree(ADD_SUB, repository / "add_sub")
    with Server(repository, f"--grpc-transport={request.param}", "--allow-client-shm=true") as server:
        yield server


def run(*command, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def statistics(server):
    return server.json("/v2/models/add_sub/stats")["model_stats"][0]["inference_stats"]


@pytest.mark.parametrize(
    ("protocol", "flags"),
    [
        ("http", ""),
        ("http", "--shared-memory=system"),
        ("grpc", ""),
        ("grpc", "--streaming --async"),
        ("grpc", "--shared-memory=system"),
    ],
)
def test_perf_analyzer(server, protocol, flags, tmp_path):
    data = {"data": [{"INPUT0": [5.0] * 16, "INPUT1": [3.0] * 16}]}
    if "shared-memory" not in flags:  # where perf_analyzer cannot check the outputs, even of Triton
        data["validation_data"] = [{"OUTPUT0": [8.0] * 16, "OUTPUT1": [2.0] * 16}]
    (tmp_path / "data.json").write_text(json.dumps(data))
    before = statistics(server)

    url = server.http_url if protocol == "http" else server.grpc_url
    load = f"-m add_sub -i {protocol} -u {url} --concurrency-range=4 {WINDOWS} {flags}"
    printed = run(peer("perf_analyzer"), *load.split(), "--input-data=data.json", "-f", "report.csv", cwd=tmp_path)

    after = statistics(server)
    answered = int(re.search(r"Request count: (\d+)", printed)[1])
    assert after["success"]["count"] - before["success"]["count"] >= answered >= WINDOW_REQUESTS
    assert after["fail"] == before["fail"]
    assert "Successful request count" in printed  # which it takes from the server's statistics
    [row] = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert server.json("/v2/systemsharedmemory/status") == []


def grpcurl(server, *words, body=None):
    return run(peer("grpcurl"), "-plaintext", *(["-d", json.dumps(body)] if body else []), server.grpc_url, *words)


def test_grpcurl_lists_and_describes(server):
    services = grpcurl(server, "list").split()
    assert {SERVICE, "grpc.health.v1.Health"} <= set(services)
    for service in services:
        assert f"{service} is a service" in grpcurl(server, "describe", service)
    assert f"{SERVICE}.ModelStreamInfer" in grpcurl(server, "list", SERVICE).split()
    assert "repeated bytes raw_input_contents = 7;" in grpcurl(server, "describe", "inference.ModelInferRequest")
    assert "int32 max_batch_size = 4;" in grpcurl(server, "describe", "inference.ModelConfig")


def test_grpcurl_calls(server):
    assert json.loads(grpcurl(server, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    config = json.loads(grpcurl(server, f"{SERVICE}/ModelConfig", body={"name": "add_sub"}))["config"]
    assert config["backend"] == "python"

    inputs = [
        {"name": name, "datatype": "FP32", "shape": [1, 16], "contents": {"fp32_contents": [value] * 16}}
        for name, value in (("INPUT0", 5), ("INPUT1", 3))
    ]
    request = {"model_name": "add_sub", "inputs": inputs}
    unary = json.loads(grpcurl(server, f"{SERVICE}/ModelInfer", body=request))
    assert [array("f", b64decode(raw)).tolist() for raw in unary["raw_output_contents"]] == [[8] * 16, [2] * 16]
    streamed = json.loads(grpcurl(server, f"{SERVICE}/ModelStreamInfer", body=request))
    assert streamed["infer_response"]["raw_output_contents"] == unary["raw_output_contents"]
