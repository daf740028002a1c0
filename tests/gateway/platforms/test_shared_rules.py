"""Each API is off without its flag. With it, the gateway's own rules refuse a call in the API's error form."""

from typing import NamedTuple

import pytest

from tests.gateway.access.serving import bearer, write_keys
from tests.gateway.platforms.serving import Api, write_model
from tests.support.metrics_page import MetricsPage
from tests.support.server import Server, free_ports

pytestmark = pytest.mark.slow


class Call(NamedTuple):
    path: str
    body: object
    error_members: set[str]


KSERVE_BODY = {"inputs": [{"name": "file", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}]}
CALLS = {
    "openai": Call("/v1/embeddings", {"model": "echo", "input": "a"}, {"message", "type", "param", "code"}),
    "tfserving": Call("/v1/models/echo:predict", {"instances": ["a"]}, {"error"}),
    "torchserve": Call("/predictions/echo", b"a", {"code", "type", "message"}),
    "sagemaker": Call("/invocations", KSERVE_BODY, {"error"}),
    "vertex-ai": Call("/predict", KSERVE_BODY, {"error"}),
}
MOST_BODY_BYTES = 1000


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Its one model embeds text, so that every API can call it."""
    folder = write_model(tmp_path_factory.mktemp("shared") / "echo", "echo", '{"same": (file == b"a").astype("f")}')
    config = folder / "config.pbtxt"
    config.write_text(config.read_text().replace('"same" data_type: TYPE_STRING', '"same" data_type: TYPE_FP32'))
    return folder.parent


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    ports = dict(zip(("sagemaker", "vertex-ai"), free_ports(2), strict=True))
    callers = {name: {"roles": ["infer"]} for name in ("calm", *CALLS)}
    one_request_each = {name: {"requests_per_s": 0.001, "burst": 1} for name in CALLS}
    flags = [
        *(f"--allow-{name}=true" for name in CALLS),
        *(f"--{name}-port={port}" for name, port in ports.items()),
        write_keys(tmp_path_factory.mktemp("keys") / "keys.yaml", callers, **one_request_each),
        *(f"--http-max-input-size={MOST_BODY_BYTES}", "--public-metrics"),
    ]
    with Server(repository, *flags) as running:
        running.apis = {name: Api(ports.get(name, running.http_port)) for name in CALLS}
        yield running


@pytest.mark.parametrize("name", CALLS)
def test_credentials_limits_and_metrics(server, name):
    api, (path, body, members) = server.apis[name], CALLS[name]

    def answered():
        return sum(MetricsPage(server.metrics()).by("code", "trimaran_gateway_requests_total", model="echo").values())

    before = answered()
    assert api("POST", path, body, bearer(name)).status == 200
    refusals = [
        api("POST", path, body),
        api("POST", path, body, bearer(name)),
        api("POST", path, b" " * (MOST_BODY_BYTES + 1), bearer("calm")),
    ]
    assert [each.status for each in refusals] == [401, 429, 400]
    assert [set(each.json["error"] if name == "openai" else each.json) for each in refusals] == [members] * 3
    assert b"--http-max-input-size" in refusals[-1].body
    assert answered() - before == 1


def test_no_api_is_open_without_its_flag(repository):
    with Server(repository) as server:
        api = Api(server.http_port)
        assert [api("POST", path, body).status for path, body, _ in CALLS.values()] == [404] * len(CALLS)
        assert "SageMaker" not in server.log and "Vertex AI" not in server.log
