"""Background work on the event loop."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from typing import Any

logger = logging.getLogger(__name__)

_running: set[asyncio.Task[Any]] = set()  # the event loop itself holds tasks only weakly
_listening: set[asyncio.Server] = set()


def spawn(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Run a coroutine that nobody awaits. An exception that escapes it is logged."""
    task = asyncio.get_running_loop().create_task(coroutine)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


def keep_listening(server: asyncio.Server) -> None:
    """For as long as the process lives. uvloop lets a Unix server be collected, and closes its descriptor twice."""
    _listening.add(server)


async def until_terminated(*essential: Coroutine[Any, Any, Any]) -> None:
    """Return on SIGTERM, leaving the essential coroutines running. If one of them raises first, raise that."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    waiting = {asyncio.create_task(coroutine) for coroutine in (*essential, terminated.wait())}
    _running.update(waiting)
    while not terminated.is_set():
        done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("a background task failed", exc_info=error)
