"""What each part of a cluster answers on its metrics port: its own metrics, and Kubernetes' three probes."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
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
    if not (options.part and options.metrics_listener):
        return
    from trimaran.host.bounded_server import BoundedServer  # noqa: PLC0415 (only a cluster's parts need aiohttp)

    async def answer(path: str) -> tuple[HTTPStatus, str]:
        unstarted = "" if has_started() else "waiting for the rest of the cluster; the log says for what"
        match path.rstrip("/"):
            case "/metrics":
                is_ready = not (unstarted or await why_unready())
                return HTTPStatus.OK, _own_metrics(options, is_ready) + await metrics()
            case "/health/live":
                problem = ""
            case "/health/startup":
                problem = unstarted
            case "/health/ready":
                problem = unstarted or await why_unready()
            case _:
                return HTTPStatus.NOT_FOUND, "this port has /metrics, /health/startup, /health/ready and /health/live\n"
        return (HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n") if problem else (HTTPStatus.OK, "ok\n")

    listening = socket.socket(fileno=options.metrics_listener.descriptor)
    listening.set_inheritable(False)
    keep_listening(await asyncio.get_running_loop().create_server(BoundedServer(answer), sock=listening))


def _own_metrics(options: ServerOptions, is_ready: bool) -> str:
    page, process = Page(), psutil.Process()
    page.add(PART_READY, Labels([("part", "head" if options.node.is_head else options.part)]), int(is_ready))
    page.add(PROCESS_CPU, NO_LABELS, round(sum(process.cpu_times()[:2]), 2))
    page.add(PROCESS_MEMORY, NO_LABELS, process.memory_info().rss)
    return page.text()
