"""What a client can make the gateway hold with no credential, or by not reading."""

import gzip

import ngh2
import numpy as np
import pytest

from tests.gateway.access.serving import bearer, write_keys, write_models
from tests.gateway.grpc_client import MODEL_INFER, BareClient, request
from tests.gateway.http.test_connection import Client
from tests.support.server import Server, wait_until
from trimaran.wire.grpc_framing import PREFIX

pytestmark = pytest.mark.slow

MOST_CONNECTIONS = 8
CREDENTIAL = (b"authorization", bearer("user")["authorization"].encode())
WATCH = "/grpc.health.v1.Health/Watch"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    flags = [write_keys(folder / "keys", {"user": {"roles": ["infer"]}}), f"--max-connections={MOST_CONNECTIONS}"]
    with Server(*write_models(folder / "models"), *flags, "--max-receiving-size=2MB") as running:
        yield running
        assert "Traceback" not in running.log


def live(*fields, body=b""):
    return "\r\n".join(["GET /v2/health/live HTTP/1.1", *fields, "", ""]).encode() + body


def status_of(event):
    return dict(event.headers).get(b"grpc-status")


@pytest.mark.parametrize("field", ["Content-Length: 1000000", "Transfer-Encoding: chunked"])
def test_a_probes_body_is_refused_before_it_comes(server, field):
    with Client(server, live(field)) as client:
        status, answer = client.answer()
    assert (status, "reads no body" in answer["error"]) == (400, True)


def test_a_probes_body_is_not_decompressed(server):
    cut_short = gzip.compress(bytes(100_000))[:-4]
    with Client(server, live("Content-Encoding: gzip", f"Content-Length: {len(cut_short)}", body=cut_short)) as client:
        assert client.head()[0] == 200


def test_the_oldest_watcher_of_health_makes_room(server):
    with BareClient(server) as client:
        streams = []
        for _ in range(MOST_CONNECTIONS + 1):
            streams.append(client.open(WATCH))
            client.h2.send_data(streams[-1], PREFIX.pack(0, 0), end_stream=True)
            client.flush()
            client.seen.clear()
            assert [event.stream_id for event in client.read_until(ngh2.DataReceived)] == streams[-1:]
        [ended] = client.read_until(ngh2.TrailersReceived)
    assert (ended.stream_id, status_of(ended)) == (streams[0], b"14")


@pytest.mark.parametrize(("path", "status"), [(WATCH, b"4"), (MODEL_INFER, b"16")])
def test_a_call_that_a_stranger_leaves_open_is_ended_and_forgotten(server, path, status):
    with BareClient(server) as client:
        client.open(path)
        assert status_of(*client.read_until(ngh2.ResponseReceived)) == status
        assert client.read_until(ngh2.StreamReset)[0].error_code == ngh2.ErrorCode.NO_ERROR


def test_a_connection_with_too_many_unread_answers_gets_no_more_calls(server):
    def is_refused(client, message):
        client.seen.clear()
        client.infer(message, CREDENTIAL)
        return status_of(*client.read_until(ngh2.ResponseReceived)) == b"14"

    with BareClient(server, window_bytes=0) as client, BareClient(server) as other:
        client.read_until(ngh2.SettingsReceived)
        assert not any(is_refused(client, request("echo", np.arange(200_000))) for _ in range(3))
        wait_until(lambda: is_refused(client, request("echo", [1])))
        assert not is_refused(other, request("echo", [1]))
        client.h2.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: 2**24})
        client.h2.set_local_window_size(2**24)
        wait_until(lambda: not is_refused(client, request("echo", [1])))
