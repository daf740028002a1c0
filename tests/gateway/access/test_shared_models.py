"""Tenants with JWTs use the same models of a running server, and none reaches another's sequences or answers."""

import json
import time

import jwt
import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.gateway.access.serving import BODY, call, error_of, replace_file
from tests.gateway.grpc_client import request, values
from tests.support.server import Server, free_ports, wait_until

pytestmark = pytest.mark.slow

SECRET = "0123456789abcdef" * 2
TENSORS = 'input { name: "X" data_type: TYPE_INT32 dims: -1 } output { name: "X" data_type: TYPE_INT32 dims: -1 }'
# It counts the requests that it has run for each sequence id.
COUNTER = """from collections import Counter
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    seen = Counter()

    def execute(self, requests):
        [request] = requests
        self.seen[request.correlation_id()] += 1
        count = np.array([self.seen[request.correlation_id()]], np.int32)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("X", count)])]
"""
RELAY = """import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        sequence = {"correlation_id": request.correlation_id(), "flags": request.flags()}
        inner = pb_utils.InferenceRequest(
            model_name="stateful", inputs=request.inputs(), requested_output_names=["X"], **sequence
        )
        return [inner.exec()]
"""
STEP = 'model_name: "stateful" model_version: -1 input_map { key: "X" value: "X" } output_map { key: "X" value: "Y" }'
MODELS = {
    "stateful": (
        f'backend: "python" {TENSORS} sequence_batching {{ max_sequence_idle_microseconds: 600000000 }}',
        COUNTER,
    ),
    "cached": (f'backend: "python" {TENSORS} response_cache {{ enable: true }}', COUNTER),
    "relay": (f'backend: "python" {TENSORS}', RELAY),
    "pipeline": (
        'platform: "ensemble" input { name: "X" data_type: TYPE_INT32 dims: -1 } '
        f'output {{ name: "Y" data_type: TYPE_INT32 dims: -1 }} ensemble_scheduling {{ step {{ {STEP} }} }}',
        "",
    ),
}


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    replace_file(path := tmp_path_factory.mktemp("jwt") / "secret", SECRET.encode())
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory, secret_file):
    repository = tmp_path_factory.mktemp("shared")
    for name, (config, source) in MODELS.items():
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(config)
        if source:
            (repository / name / "1" / "model.py").write_text(source)
    flags = [f"--jwt-secret-file={secret_file}", "--jwt-issuer=https://id.test", "--jwt-audience=models"]
    [vertex_port] = free_ports(1)
    flags += ["--allow-vertex-ai=true", f"--vertex-ai-port={vertex_port}", "--vertex-ai-default-model=cached"]
    with Server(repository, *flags, "--cache-config=local,size=1000000", "--log-verbose=1") as running:
        running.vertex_port = vertex_port
        yield running
        assert "eyJ" not in running.log and SECRET not in running.log


def bearer(tenant, secret=SECRET, **changes):
    claims = {"iss": "https://id.test", "aud": "models", "exp": time.time() + 600, "tenant": tenant, "roles": "infer"}
    return {"authorization": f"Bearer {jwt.encode(claims | changes, secret)}"}


def step(server, model, headers, sequence_id, flag=None):
    """The model's count, or the error."""
    parameters = {"sequence_id": sequence_id} | ({f"sequence_{flag}": True} if flag else {})
    answer = server.http(f"/v2/models/{model}/infer", BODY | {"parameters": parameters}, headers)
    return json.loads(answer[1])["outputs"][0]["data"][0] if answer[0] == 200 else error_of(answer)[1]


@pytest.mark.parametrize(("model", "sequence_id"), [("stateful", 1), ("pipeline", 2), ("relay", 3)])
def test_a_sequence_is_its_tenants_own_until_it_ends(server, model, sequence_id):
    acme, rival = bearer("acme", models=[model]), bearer("rival")
    assert step(server, model, acme, sequence_id, "start") == 1
    for way in {model, "stateful"}:
        assert "must specify the START flag" in step(server, way, rival, sequence_id)
        assert "must specify the START flag" in step(server, way, rival, sequence_id, "end")
        assert "another tenant's" in step(server, way, rival, sequence_id, "start")
    redirected = rival | {"X-Vertex-Ai-Triton-Redirect": "v2/models/stateful/infer"}
    body = BODY | {"parameters": {"sequence_id": sequence_id}}
    assert "START flag" in error_of(server.http("/predict", body, redirected, server.vertex_port))[1]
    message = request("stateful", [1])
    message.parameters["sequence_id"].int64_param = sequence_id
    message.parameters["sequence_start"].bool_param = True
    assert call(server.grpc_url, "ModelInfer", message, rival)[0] == "ALREADY_EXISTS"
    assert "another tenant's" in call(server.grpc_url, "ModelStreamInfer", iter([message]), rival)[1][0].error_message
    assert step(server, model, bearer("acme", sub="colleague"), sequence_id, "end") == 2
    assert step(server, model, rival, sequence_id, "start") == 3
    assert step(server, model, rival, sequence_id, "end") == 4


def test_a_cached_answer_is_its_tenants_own(server):
    """From the second time on, the gateway recognises the message."""
    answers = [
        call(server.grpc_url, "ModelInfer", request("cached", [1]), bearer(tenant))[1]
        for tenant in ("acme", "acme", "rival", "rival", "acme")
    ]
    assert [values(each)[0] for each in answers] == [1, 1, 2, 2, 1]


@pytest.mark.parametrize(
    ("changes", "statuses"),
    [
        ({}, (200, "OK")),
        ({"exp": 1}, (401, "UNAUTHENTICATED")),
        ({"aud": "other"}, (401, "UNAUTHENTICATED")),
        ({"secret": SECRET[::-1]}, (401, "UNAUTHENTICATED")),
        ({"roles": "guest"}, (403, "PERMISSION_DENIED")),
        ({"models": "relay"}, (403, "PERMISSION_DENIED")),
    ],
)
def test_a_jwt_means_the_same_on_both_protocols(server, changes, statuses):
    headers, message = bearer("acme", **changes), pb.ModelMetadataRequest(name="cached")
    over_http = server.http("/v2/models/cached", None, headers)
    assert (over_http[0], call(server.grpc_url, "ModelMetadata", message, headers)[0]) == statuses


def test_a_new_secret_ends_the_tokens_of_the_old_one(server, secret_file):
    old, new = bearer("acme"), bearer("acme", SECRET[::-1])
    assert server.http("/v2", None, old)[0] == 200
    replace_file(secret_file, SECRET[::-1].encode())
    try:
        wait_until(lambda: server.http("/v2", None, old)[0] == 401)
        assert server.http("/v2", None, new)[0] == 200
    finally:
        replace_file(secret_file, SECRET.encode())
        wait_until(lambda: server.http("/v2", None, old)[0] == 200)
