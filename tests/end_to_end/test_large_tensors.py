"""Large tensors cross in the gateway's shared memory. Each request must still get its own bytes, whatever happens."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.support.server import HOST, Server, wait_until

ELEMENTS = 150_000
TENSORS = 'input { name: "X" data_type: TYPE_INT32 dims: -1 } output { name: "Y" data_type: TYPE_INT32 dims: -1 }\n'
STEP = """step {{ model_name: "negate" model_version: -1
    input_map {{ key: "X" value: "{}" }} output_map {{ key: "Y" value: "{}" }} }}"""
NEGATE = """
import os, pathlib, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    kept = []

    def execute(self, requests):
        (request,) = requests
        time.sleep(0.002)
        mark = pathlib.Path(os.environ["MARKS"], "died")
        if request.request_id() == "die" and not mark.exists():
            mark.touch()
            os._exit(1)
        x = request.inputs()[0].as_numpy()
        x *= -1
        self.kept = [*self.kept[-8:], (x, x.sum())]
        assert all(array.sum() == total for array, total in self.kept)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("large")
    steps = STEP.format("X", "between") + STEP.format("between", "Y")
    files = {
        "negate/config.pbtxt": f'backend: "python" {TENSORS}',
        "negate/trimaran.yaml": "replay: true",
        "negate/1/model.py": NEGATE,
        "twice/config.pbtxt": f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {steps} }} '
        "response_cache { enable: true }",
        "twice/1/empty": "",
    }
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    environment = {"MARKS": str(tmp_path_factory.mktemp("marks"))}
    with Server(repository, "--cache-config=local,size=20000000", env=environment) as running:
        yield running
        assert "Traceback" not in running.log


def ask(server, protocol, seed, model="negate", label=None):
    module, port = (
        (tritonclient.http, server.http_port) if protocol == "http" else (tritonclient.grpc, server.grpc_port)
    )
    values = np.random.default_rng(seed).integers(-1000, 1000, ELEMENTS + seed % 2, np.int32)
    tensor = module.InferInput("X", values.shape, "INT32")
    tensor.set_data_from_numpy(values)
    label = label or f"{seed:04}"
    with closing(module.InferenceServerClient(f"{HOST}:{port}")) as client:
        result = client.infer(model, [tensor], request_id=label)
    response = result.get_response()
    assert (response["id"] if protocol == "http" else response.id) == label
    assert np.array_equal(result.as_numpy("Y"), -values if model == "negate" else values)


def hang_up(server, sent_share):
    text = b'{"inputs":[{"name":"X","datatype":"INT32","shape":[%d],"parameters":{"binary_data_size":%d}}]}'
    text %= (ELEMENTS, 4 * ELEMENTS)
    head = b"POST /v2/models/negate/infer HTTP/1.1\r\nInference-Header-Content-Length: %d\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection((HOST, server.http_port)) as client:
        client.sendall(head % (len(text), len(text) + 4 * ELEMENTS) + text + b"\xff" * int(4 * ELEMENTS * sent_share))


def blocks_of(process):
    return sum("trimaran-arena" in os.path.realpath(each) for each in Path(f"/proc/{process.pid}/fd").iterdir())


def ask_many(server, trouble):
    with ThreadPoolExecutor(8) as pool:
        asked = []
        for seed in range(48):
            asked.append(pool.submit(ask, server, ("http", "grpc")[seed % 4 // 2], seed))
            asked.append(pool.submit(trouble, seed))
        for each in asked:
            each.result()


def test_each_request_gets_its_own_values_while_other_clients_hang_up(server):
    ask_many(server, lambda seed: hang_up(server, (0.5, 1)[seed % 2]))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_ensemble_and_the_cache_read_a_lent_tensor(server, protocol):
    for seed in (1, 3, 1, 3):
        ask(server, protocol, seed, "twice")


def test_requests_are_replayed_with_their_own_values_when_the_worker_dies(server):
    ask_many(server, lambda seed: seed == 20 and ask(server, "http", 99, label="die"))
    assert "replaying 1 request" in server.log


def test_requests_are_resent_with_their_own_values_when_the_scheduler_dies(server):
    ask_many(server, lambda seed: seed == 20 and os.kill(server.service("scheduler").pid, signal.SIGKILL))


def test_a_tensor_lies_in_shared_memory_that_is_freed_when_traffic_ends(server):
    ask(server, "grpc", 0)
    assert blocks_of(server.service("gateway"))
    wait_until(lambda: not any(map(blocks_of, server.tree())))
