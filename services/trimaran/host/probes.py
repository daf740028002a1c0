"""What each part of a cluster answers on its metrics port: its own metrics, and three probes."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import psutil

from trimaran.model.options import ServerOptions
from trimaran.telemetry.prometheus import NO_LABELS, Family, Labels, Page
from trimaran.wire.tasks import keep_listening

PART_READY = Family("trimaran_part_ready", "gauge", "1 while this part of a cluster passes its readiness probe")
PROCESS_CPU = Family("process_cpu_seconds_total", "counter", "CPU time of this part's main process")
PROCESS_MEMORY = Family("process_resident_memory_bytes", "gauge", "Resident memory of this part's main process")

_CLIENT_PATIENCE_S = 30
_LONGEST_REQUEST_BYTES = 16 * 1024
_MOST_CONNECTIONS = 256


async def _nothing() -> str:
    return ""


async def serve_probes(
    options: ServerOptions,
    *,
    has_started: Callable[[], bool],
    why_unready: Callable[[], Awaitable[str]] = _nothing,
    metrics: Callable[[], Awaitable[str]] = _nothing,
) -> None:
    """Returns once it listens. Under `trimaran serve`, whose gateway has the metrics port, it does nothing."""
    if options.part and options.metrics_listener:
        part = "head" if options.node.is_head else options.part
        listening = socket.socket(fileno=options.metrics_listener.descriptor)
        listening.set_inheritable(False)
        probes = _Probes(part, has_started, why_unready, metrics)
        keep_listening(await asyncio.start_server(probes.answer, sock=listening, limit=_LONGEST_REQUEST_BYTES))


class _Probes:
    def __init__(
        self,
        part: str,
        has_started: Callable[[], bool],
        why_unready: Callable[[], Awaitable[str]],
        metrics: Callable[[], Awaitable[str]],
    ) -> None:
        self._part = part
        self._has_started = has_started
        self._why_unready = why_unready
        self._metrics = metrics
        self._connections: dict[asyncio.StreamWriter, None] = {}  # oldest first

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One request on each connection. The oldest makes room, or idle ones could fail the liveness probe."""
        if len(self._connections) >= _MOST_CONNECTIONS:
            self._drop(next(iter(self._connections)))
        self._connections[writer] = None
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_CLIENT_PATIENCE_S):
                    response = await self._respond(await reader.readuntil(b"\r\n\r\n"))
                    if not writer.is_closing():
                        writer.write(response)
                        writer.close()
                        await writer.wait_closed()
        finally:
            self._drop(writer)

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        """Closing would keep an unread page for as long as its client stays."""
        self._connections.pop(writer, None)
        writer.transport.abort()

    async def _respond(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        status, text = await self._page(method, rest.partition(b" ")[0].partition(b"?")[0].rstrip(b"/"))
        body = text.encode()
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    async def _page(self, method: bytes, path: bytes) -> tuple[HTTPStatus, str]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, "use GET\n"
        match path:
            case b"/metrics":
                return HTTPStatus.OK, await self._own_metrics() + await self._metrics()
            case b"/health/live":
                problem = ""
            case b"/health/startup":
                problem = self._why_unstarted()
            case b"/health/ready":
                problem = self._why_unstarted() or await self._why_unready()
            case _:
                return HTTPStatus.NOT_FOUND, "this port has /metrics, /health/startup, /health/ready and /health/live\n"
        return (HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n") if problem else (HTTPStatus.OK, "ok\n")

    def _why_unstarted(self) -> str:
        return "" if self._has_started() else "waiting for the rest of the cluster; the log says for what"

    async def _own_metrics(self) -> str:
        page, process = Page(), psutil.Process()
        is_ready = self._has_started() and not await self._why_unready()
        page.add(PART_READY, Labels([("part", self._part)]), int(is_ready))
        page.add(PROCESS_CPU, NO_LABELS, round(sum(process.cpu_times()[:2]), 2))
        page.add(PROCESS_MEMORY, NO_LABELS, process.memory_info().rss)
        return page.text()
