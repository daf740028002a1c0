"""An ONNX file with no config is a model."""

from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from tests.backends.onnx_models import node, save, tensor
from tests.support.metrics_page import MetricsPage
from tests.support.server import Server, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Beside each row doubled, the model gives the sum of the whole batch that it ran on."""
    repository = tmp_path_factory.mktemp("onnx")
    nodes = [
        node("Add", "X X", "DOUBLE"),
        node("ReduceSum", "X", "sum"),
        node("Shape", "X", "shape"),
        node("Expand", "sum shape", "BATCH_SUM"),
    ]
    x, *outputs = (tensor(name, ["batch", 1], onnx.TensorProto.INT64) for name in ("X", "DOUBLE", "BATCH_SUM"))
    save(repository / "bare", nodes, [x], outputs)
    with Server(repository) as server:
        yield server


def infer(server, number):
    request = {"inputs": [{"name": "X", "datatype": "INT64", "shape": [1, 1], "data": [number]}]}
    return {output["name"]: output["data"][0] for output in server.json("/v2/models/bare/infer", request)["outputs"]}


def test_the_config_is_completed_from_the_file(server):
    config = server.json("/v2/models/bare/config")
    assert (config["backend"], config["max_batch_size"]) == ("onnxruntime", 4)
    assert "dynamic_batching" in config
    assert [group["count"] for group in config["instance_group"]] == [2]
    tensors = {each["name"]: (each["data_type"], each["dims"]) for each in config["input"] + config["output"]}
    assert tensors == dict.fromkeys(("X", "DOUBLE", "BATCH_SUM"), ("TYPE_INT64", [1]))


def test_a_batch_is_one_run(server):
    def pending():
        return MetricsPage(server.metrics()).value("nv_inference_pending_request_count")

    workers = server.service("control").children()
    bits = [1 << place for place in range(14)]
    with ThreadPoolExecutor(len(bits)) as threads:
        try:
            for worker in workers:  # so that a queue builds up, however fast the machine is
                worker.suspend()
            futures = [threads.submit(infer, server, bit) for bit in bits]
            wait_until(lambda: pending() >= 6)  # the two instances hold at most four each
        finally:
            for worker in workers:
                worker.resume()
    answers = [future.result() for future in futures]

    assert [answer["DOUBLE"] for answer in answers] == [2 * bit for bit in bits]
    batches = {answer["BATCH_SUM"] for answer in answers}
    assert sum(batches) == sum(bits)
    assert max(batch.bit_count() for batch in batches) == 4
    assert server.json("/v2/models/bare/stats")["model_stats"][0]["execution_count"] == len(batches)
