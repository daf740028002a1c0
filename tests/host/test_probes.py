import asyncio
import socket

import uvloop

from tests.support.server import HOST
from trimaran.host import probes
from trimaran.model.options import Listener, ServerOptions

PAGE = "# a line\n" * 1_000_000


async def start():
    async def metrics():
        return PAGE

    listening = socket.create_server((HOST, 0))
    port = listening.getsockname()[1]
    options = ServerOptions(part="gateway", metrics_listener=Listener(HOST, port, descriptor=listening.detach()))
    await probes.serve_probes(options, has_started=lambda: True, metrics=metrics)
    return port


async def get(port, path):
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(f"GET {path} HTTP/1.1\r\n\r\n".encode())
    answer = await reader.read()
    writer.close()
    return answer.decode()


def test_idle_connections_do_not_fail_the_liveness_probe(monkeypatch):
    async def scene():
        port = await start()
        idle = [await asyncio.open_connection(HOST, port) for _ in range(5)]
        assert (await get(port, "/health/live")).startswith("HTTP/1.1 200")
        assert await idle[0][0].read() == b""
        for _, writer in idle:
            writer.close()

    monkeypatch.setattr(probes, "_MOST_CONNECTIONS", 3)
    uvloop.run(scene())


def test_a_large_page_arrives_whole():
    async def scene():
        assert (await get(await start(), "/metrics")).endswith(PAGE)

    uvloop.run(scene())
