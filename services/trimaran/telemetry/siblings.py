"""Under `trimaran serve`, the gateway that is scraped collects the other processes' pages from Unix sockets."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from trimaran.model.options import ServerOptions
from trimaran.wire.tasks import keep_listening

_TIMEOUT_S = 2


async def offer_page(options: ServerOptions, name: str, render: Callable[[], str]) -> None:
    """Returns once it listens. A part of a cluster has a metrics port of its own, and offers nothing."""

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(render().encode() + b"\0")

    if options.metrics_listener and not options.part:
        path = Path(options.run_dir, f"{name}.metrics")
        path.unlink(missing_ok=True)
        keep_listening(await asyncio.start_unix_server(answer, path))


async def offered_pages(options: ServerOptions) -> list[str]:
    """The caller's own among them. That of a process which is restarting or frozen is empty."""
    return await asyncio.gather(*map(_fetch, sorted(Path(options.run_dir).glob("*.metrics"))))


async def _fetch(path: Path) -> str:
    with suppress(OSError):
        async with asyncio.timeout(_TIMEOUT_S):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                page = await reader.read()
        if page.endswith(b"\0"):  # or else its process died halfway
            return page[:-1].decode()
    return ""
