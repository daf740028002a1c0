"""Models and a client for the tests of other platforms' APIs."""

import http.client
import json
import struct
from contextlib import closing
from typing import NamedTuple

from tests.support.server import HOST, TIMEOUT_S

HEALTH_ROUTE = "/v1/endpoints/12/deployedModels/34"
PREDICT_ROUTE = f"{HEALTH_ROUTE}:predict"

TWO = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [2]}]}
_BINARY = {
    "inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "parameters": {"binary_data_size": 4}}],
    "parameters": {"binary_data_output": True},
}
BINARY_JSON = json.dumps(_BINARY).encode()
BINARY_TWO = BINARY_JSON + struct.pack("<f", 2)

_SCALAR = "dims: 1 reshape { shape: [] }"
# The config of each, and the expression that gives its outputs.
MODELS = {
    "double": (
        'input { name: "X" data_type: TYPE_FP32 dims: 1 } output { name: "Y" data_type: TYPE_FP32 dims: 1 }',
        '{"Y": X * 2}',
    ),
    "half_plus_three": (
        f'input {{ name: "x" data_type: TYPE_FP32 {_SCALAR} }} output {{ name: "y" data_type: TYPE_FP32 {_SCALAR} }}',
        '{"y": x / 2 + 3}',
    ),
    "sensors": (
        f"""input {{ name: "tag" data_type: TYPE_STRING {_SCALAR} }}
        input {{ name: "signal" data_type: TYPE_INT32 dims: 5 }}
        input {{ name: "sensor" data_type: TYPE_FP16 dims: [2, 2] }}
        output {{ name: "tag_bytes" data_type: TYPE_STRING {_SCALAR} }}
        output {{ name: "peak" data_type: TYPE_INT32 {_SCALAR} }}
        output {{ name: "halved" data_type: TYPE_FP16 dims: [2, 2] }}""",
        '{"tag_bytes": tag, "peak": signal.max(1), "halved": sensor / 2}',
    ),
    "total": (
        'input { name: "file" data_type: TYPE_UINT8 dims: -1 } output { name: "sum" data_type: TYPE_INT64 dims: 1 }',
        '{"sum": file.sum(1, "int64", keepdims=True)}',
    ),
    "echo": (
        'input { name: "file" data_type: TYPE_STRING dims: 1 } output { name: "same" data_type: TYPE_STRING dims: 1 }',
        '{"same": file if file[0, 0] != b"crash" else 1 / 0}',
    ),
}
_SOURCE = """import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        results = [eval({!r}, {{each.name(): each.as_numpy() for each in request.inputs()}}) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in result.items()]) for result in results]
"""


def write_model(folder, kind, expression=None):
    tensors, usual = MODELS[kind]
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(_SOURCE.format(expression or usual))
    (folder / "config.pbtxt").write_text(f'name: "{folder.name}" backend: "python" max_batch_size: 4 {tensors}')
    return folder


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage

    @property
    def json(self):
        return json.loads(self.body)


class Api:
    def __init__(self, port):
        self.port = port

    def __call__(self, method, path, body=None, headers=None):
        """Anything but bytes is sent as JSON."""
        if not isinstance(body, bytes | None):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=TIMEOUT_S)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.read(), response.headers)
