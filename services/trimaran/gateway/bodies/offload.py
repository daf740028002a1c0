"""Work on a large body, done off the event loop so that health checks and other calls are still answered.

The work must come in short steps, or release the GIL. One thread does it all, so only one body at a time is inflated.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from trimaran.gateway.bodies.receive_limit import ReceiveLimit

T = TypeVar("T")

LARGE_BODY_BYTES = 4 * 1024 * 1024

_thread = ThreadPoolExecutor(1, "offload")


async def offload_if_large(size_bytes: int, work: Callable[..., T], *arguments: Any) -> T:
    if size_bytes <= LARGE_BODY_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_thread, work, *arguments)


class OffloadedWork:
    """Calls `then` with the result or `failed` with the error, on the loop. Implements HTTP's `Exchange`."""

    def __init__(
        self,
        receive_limit: ReceiveLimit,
        size_bytes: int,
        work: Callable[[], T],
        then: Callable[[T], None],
        failed: Callable[[Exception], None],
    ) -> None:
        """The body counts against the limit while it waits. Raises ServingError if it does not fit."""
        self._release = partial(receive_limit.change, size_bytes, 0)
        if not receive_limit.change(0, size_bytes):
            self._release()
            raise receive_limit.refusal(size_bytes)
        self._is_abandoned = False
        self._future: asyncio.Future[Any] | None = asyncio.get_running_loop().run_in_executor(_thread, work)
        self._future.add_done_callback(partial(self._done, then, failed))

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._future:
            self._future.cancel()

    def drained(self) -> None:
        pass

    def _done(self, then: Callable[[T], None], failed: Callable[[Exception], None], future: asyncio.Future[T]) -> None:
        """It leaves no cycle, which would keep the body, uncounted, until the next garbage collection."""
        self._release()
        self._future = None
        if not self._is_abandoned:
            try:
                then(future.result())
            except Exception as error:
                del future  # it holds the error, whose traceback holds this frame
                failed(error)
