"""The response cache in a running server, across reloads and restarts."""

import pytest

from tests.support.metrics_page import MetricsPage
from tests.support.redis_server import RedisServer
from tests.support.server import TIMEOUT_S, Server, wait_until

PASSWORD = "open-sesame"
CONFIG = """
input { name: "x" data_type: TYPE_INT32 dims: -1 }
output { name: "y" data_type: TYPE_INT32 dims: -1 }
response_cache { enable: true }
"""
PIPELINE = """
platform: "ensemble"
ensemble_scheduling { step {
  model_name: "scale" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
} }
"""
SCALE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", each.inputs()[0].as_numpy() * {factor})]) for each in requests]
"""
# From a thread of its own, so the server cannot tell which request a call serves.
CALLER = """
from concurrent.futures import ThreadPoolExecutor

import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        calls = [pb.InferenceRequest(model_name="scale", requested_output_names=["y"], inputs=each.inputs())
                 for each in requests]
        with ThreadPoolExecutor() as threads:
            answers = threads.map(pb.InferenceRequest.exec, calls)
        return [pb.InferenceResponse(answer.output_tensors()) for answer in answers]
"""
MODELS = ("scale", "pipeline", "caller")


def write(repository, model, config='backend: "python"', code=None):
    (repository / model / "1").mkdir(parents=True, exist_ok=True)
    (repository / model / "config.pbtxt").write_text(config + CONFIG)
    if code:
        (repository / model / "1" / "model.py").write_text(code)


@pytest.fixture
def repository(tmp_path):
    write(tmp_path, "scale", code=SCALE.format(factor=2))
    write(tmp_path, "caller", code=CALLER)
    write(tmp_path, "pipeline", PIPELINE)
    return tmp_path


def infer(server, model, numbers):
    tensor = {"name": "x", "datatype": "INT32", "shape": [len(numbers)], "data": numbers}
    return server.json(f"/v2/models/{model}/infer", {"inputs": [tensor]})["outputs"][0]["data"]


def executions(server):
    return MetricsPage(server.metrics()).by("model", "nv_inference_exec_count")


def test_repeats_hit_until_a_model_behind_them_is_reloaded(repository):
    flags = "--cache-config=local,size=10000000", "--model-control-mode=explicit", "--load-model=*"
    with Server(repository, *flags) as server:
        for rounds, factor in ((1, 2), (2, 3)):
            write(repository, "scale", code=SCALE.format(factor=factor))
            server.json("/v2/repository/models/scale/load", {})
            for numbers in ([1], list(range(20_000))):
                for model in reversed(MODELS * 2):
                    assert infer(server, model, numbers) == [number * factor for number in numbers]
            assert executions(server) == dict.fromkeys(MODELS, 2 * rounds)
        assert MetricsPage(server.metrics()).value("nv_cache_num_entries") == 8


def test_redis_outlives_the_server_and_the_server_outlives_redis(repository):
    with RedisServer(password=PASSWORD) as redis:
        settings = redis.settings | {"wait_timeout": "60000"}  # so that a busy machine costs no hits
        flags = ["--log-verbose=1", *(f"--cache-config=redis,{name}={value}" for name, value in settings.items())]
        with Server(repository, *flags) as first:
            wait_until(lambda: "is using Redis" in first.log)
            assert [infer(first, model, [1]) for model in MODELS] == [[2]] * 3
            wait_until(lambda: redis.client.dbsize() == 3)
        with Server(repository, *flags) as second:
            wait_until(lambda: "is using Redis" in second.log)
            assert [infer(second, model, [1]) for model in MODELS] == [[2]] * 3
            assert executions(second) == dict.fromkeys(MODELS, 0)
            redis.kill()
            assert [infer(second, model, [1]) for model in MODELS] == [[2]] * 3
    assert "every request misses the response cache" in second.log
    assert PASSWORD not in first.log + second.log


def test_a_bad_redis_setting_stops_the_server_with_the_reason(repository):
    server = Server(repository, "--cache-config=redis,host=127.0.0.1").start()
    try:
        assert server.process.wait(TIMEOUT_S) != 0
    finally:
        server.close()
    assert "--cache-config=redis,port=PORT" in server.log
    assert "Traceback" not in server.log
