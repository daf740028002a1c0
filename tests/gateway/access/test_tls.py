"""TLS and mutual TLS on both protocols, with certificates that change."""

import asyncio
import http.client
import json
import socket
import ssl
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
import uvloop

from tests.gateway.access.serving import BODY, call, replace_file, write_models
from tests.gateway.grpc_client import request, values
from tests.mesh.parts import make_certificate
from tests.support.server import HOST, TIMEOUT_S, Server, free_ports, wait_until
from trimaran.model.options import MeshOptions
from trimaran.wire.control.auth import open_control_port
from trimaran.wire.links import dialling
from trimaran.wire.security.credentials import Credentials

pytestmark = pytest.mark.slow


def https(server, trusted, own, body=BODY):
    """The status and the answer, or None if there is no connection."""
    context = ssl.create_default_context(cafile=trusted[0])
    if own:
        context.load_cert_chain(*own)
    with closing(http.client.HTTPSConnection(HOST, server.http_port, timeout=TIMEOUT_S, context=context)) as connection:
        try:
            connection.request("POST", "/v2/models/echo/infer", body if type(body) is bytes else json.dumps(body))
            response = connection.getresponse()
        except OSError:
            return None
        return response.status, json.load(response)


def grpcs(server, trusted, own, data=(7,)):
    files = [Path(each).read_bytes() for each in (trusted[0], *reversed(own or ()))]
    return call(server.grpc_url, "ModelInfer", request("echo", data), None, grpc.ssl_channel_credentials(*files))


def are_served(server, trusted, own):
    return [https(server, trusted, own) is not None, grpcs(server, trusted, own)[0] == "OK"]


@pytest.mark.parametrize(("transport", "is_mutual"), [("ngh2", True), ("grpcio", True), ("ngh2", False)])
def test_certificates_are_checked_and_can_be_replaced(tmp_path, transport, is_mutual):
    first, second, client, other_client = (make_certificate(tmp_path, name) for name in ("a", "b", "c", "d"))

    def install(name, source):
        replace_file(tmp_path / name, Path(source).read_bytes())

    flags = [f"--grpc-transport={transport}", "--http-max-input-size=1000000"]
    for name, source in {"server-cert": first[0], "server-key": first[1], "root-cert": client[0]}.items():
        install(name, source)
        flags += [f"--{service}-{name}={tmp_path / name}" for service in ("http", "grpc")]
    flags += [f"--{service}-use-ssl{'-mutual' * is_mutual}=true" for service in ("http", "grpc")]
    server = Server(*write_models(tmp_path / "models"), *flags).start()
    try:
        wait_until(lambda: "Trimaran has started" in server.log or server.process.poll())
        assert https(server, first, client)[1]["outputs"][0]["data"] == [7]
        assert np.array_equal(values(grpcs(server, first, client, np.arange(900_000))[1]), np.arange(900_000))
        assert https(server, first, client, bytes(3_000_000))[0] == 400
        assert are_served(server, first, None) == are_served(server, first, other_client) == [not is_mutual] * 2
        assert call(server.grpc_url, "ModelInfer", request("echo", [1]))[0] == "UNAVAILABLE"

        install("server-cert", second[0])  # its key has not come yet
        wait_until(lambda: are_served(server, first, client) and server.log.count("stays in use") == 2)
        assert are_served(server, first, client) == [True, True]
        install("server-key", second[1])
        install("root-cert", other_client[0])
        wait_until(lambda: all(are_served(server, second, other_client)))
        assert are_served(server, second, client) == [not is_mutual] * 2
        assert are_served(server, first, other_client) == [False, False]
        assert "Traceback" not in server.log
    finally:
        print(server.log[-4000:])
        server.close()


def test_the_certificate_between_services_can_be_replaced(tmp_path):
    served, renewed = make_certificate(tmp_path, "a"), make_certificate(tmp_path, "b")
    credentials = Credentials(b"s" * 16, MeshOptions(tls_cert_file=served[0], tls_key_file=served[1]))
    ports = free_ports(2)

    def are_showing(certificate):
        context = ssl.create_default_context(cafile=certificate)
        context.set_alpn_protocols(["h2"])
        for port in ports:
            try:
                context.wrap_socket(socket.create_connection((HOST, port)), server_hostname=HOST).close()
            except ssl.SSLCertVerificationError:
                return False
        return True

    def renew():
        assert (are_showing(served[0]), are_showing(renewed[0])) == (True, False)
        for old, new in zip(served, renewed, strict=True):
            replace_file(Path(old), Path(new).read_bytes())
        wait_until(lambda: are_showing(renewed[0]))

    async def listen():
        control = await open_control_port([], f"{HOST}:{ports[0]}", credentials)
        links = await dialling.listen(f"{HOST}:{ports[1]}", credentials, None)
        await links.start_serving()
        await asyncio.to_thread(renew)
        links.close()
        await control.stop(None)

    uvloop.run(listen())
