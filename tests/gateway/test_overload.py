"""Too many requests, as a client meets them: a refusal that is worth a retry, while probes and other models answer."""

import json
import shutil

import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.gateway.access.serving import BODY, bearer, call, key, write_keys
from tests.gateway.grpc_client import request
from tests.gateway.http.test_connection import INFER, Client, document, post
from tests.gateway.watching import MODELS, wait_for_mark, wait_for_queue
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

CALLERS = {"listed": {"roles": ["infer"]}, "unlisted": {"roles": ["infer"]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overload")
    shutil.copytree(MODELS, folder / "models")
    (folder / "models" / "gated" / "trimaran.yaml").write_text("queue: {max_requests: 1}\n")
    keys = write_keys(folder / "keys", CALLERS, listed={"requests_per_s": 1000})
    with Server(folder / "models", keys, "--tenant-rate-limit=1", "--public-metrics") as running:
        yield running


def test_a_full_queue_refuses_while_its_model_is_still_busy(server, tmp_path):
    gate, credential = tmp_path / "gate", bearer("listed")
    gated = post(document(1, gate=str(gate)), f"Authorization: Bearer {key('listed')}", path="/v2/models/gated/infer")
    with Client(server, gated) as running:
        wait_for_mark(gate, "started")
        with Client(server, gated) as queued:
            wait_for_queue(server, 1)
            with Client(server, gated) as refused:
                status, headers = refused.head()
            assert (status, headers["Retry-After"]) == (503, "1")
            status, error = call(server.grpc_url, "ModelInfer", request("gated", [1], gate=gate), credential)
            assert (status, "max_requests" in error) == ("UNAVAILABLE", True)

            assert [server.http(f"/v2/health/{probe}")[0] for probe in ("live", "ready")] == [200, 200]
            assert call(server.grpc_url, "ServerReady", pb.ServerReadyRequest())[1].ready
            assert json.loads(server.http(INFER, BODY, credential)[1])["outputs"][0]["data"] == [7]
            gate.touch()
            assert running.data() == queued.data() == [1]


def test_the_default_rate_holds_only_tenants_that_are_not_listed(server):
    assert server.http(INFER, BODY, bearer("unlisted"))[0] == 200
    wait_until(lambda: server.http(INFER, BODY, bearer("unlisted"))[0] == 429)
    assert [server.http(INFER, BODY, bearer("listed"))[0] for _ in range(10)] == [200] * 10
