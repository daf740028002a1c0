"""The one event loop that a model instance's coroutines share."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_CLOSE_TIMEOUT_S = 5.0


class EventLoop:
    """Has a thread of its own, so that tasks go on between batches."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = False
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop itself holds tasks only weakly
        self._thread = threading.Thread(target=self._run, name="model-event-loop", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """The coroutine runs in a copy of the caller's context."""
        return asyncio.run_coroutine_threadsafe(self._held(coroutine), self._loop)

    def close(self) -> None:
        """Cancels the tasks that are left."""
        self._closing = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_TIMEOUT_S)

    async def _held(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await coroutine

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            while not self._closing:
                # A task that calls sys.exit fails as usual, but asyncio also lets the exception end run_forever.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()
