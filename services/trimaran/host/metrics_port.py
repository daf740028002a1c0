"""What each part of a cluster answers on its metrics port: its own metrics, and Kubernetes' three probes."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

import psutil

from trimaran.model.options import ServerOptions
from trimaran.telemetry.prometheus import NO_LABELS, Family, Labels, Page
from trimaran.wire.tasks import keep_listening

PART_READY = Family("trimaran_part_ready", "gauge", "1 while this part of a cluster passes its readiness probe")
PROCESS_CPU = Family("process_cpu_seconds_total", "counter", "CPU time of this part's main process")
PROCESS_MEMORY = Family("process_resident_memory_bytes", "gauge", "Resident memory of this part's main process")


async def _nothing() -> str:
    return ""


async def serve_metrics_port(
    options: ServerOptions,
    *,
    has_started: Callable[[], bool],
    why_unready: Callable[[], Awaitable[str]] = _nothing,
    metrics: Callable[[], Awaitable[str]] = _nothing,
) -> None:
    """Returns once it listens. Under `trimaran serve`, whose gateway has the metrics port, it does nothing."""
    if options.part and options.metrics_listener:
        from trimaran.host.bounded_server import BoundedServer  # noqa: PLC0415 (only a cluster's parts need aiohttp)

        part = "head" if options.node.is_head else options.part
        listening = socket.socket(fileno=options.metrics_listener.descriptor)
        listening.set_inheritable(False)
        server = BoundedServer(_Pages(part, has_started, why_unready, metrics).page)
        keep_listening(await asyncio.get_running_loop().create_server(server, sock=listening))


@dataclass(frozen=True)
class _Pages:
    part: str
    has_started: Callable[[], bool]
    why_unready: Callable[[], Awaitable[str]]
    metrics: Callable[[], Awaitable[str]]

    async def page(self, method: str, path: str) -> tuple[HTTPStatus, str]:
        if method not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, "use GET\n"
        match path.rstrip("/"):
            case "/metrics":
                return HTTPStatus.OK, await self._own_metrics() + await self.metrics()
            case "/health/live":
                problem = ""
            case "/health/startup":
                problem = self._why_unstarted()
            case "/health/ready":
                problem = self._why_unstarted() or await self.why_unready()
            case _:
                return HTTPStatus.NOT_FOUND, "this port has /metrics, /health/startup, /health/ready and /health/live\n"
        return (HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n") if problem else (HTTPStatus.OK, "ok\n")

    def _why_unstarted(self) -> str:
        return "" if self.has_started() else "waiting for the rest of the cluster; the log says for what"

    async def _own_metrics(self) -> str:
        page, process = Page(), psutil.Process()
        is_ready = self.has_started() and not await self.why_unready()
        page.add(PART_READY, Labels([("part", self.part)]), int(is_ready))
        page.add(PROCESS_CPU, NO_LABELS, round(sum(process.cpu_times()[:2]), 2))
        page.add(PROCESS_MEMORY, NO_LABELS, process.memory_info().rss)
        return page.text()
