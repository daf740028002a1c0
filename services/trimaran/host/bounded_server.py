"""aiohttp's server, with a bound on the number of its connections and on their age."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

_CONNECTION_TIMEOUT_S = 30
_MAX_CONNECTIONS = 256

logger = logging.getLogger(__name__)
# A malformed request gets status 400. Its traceback would let any client fill the log.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class BoundedServer(web.Server):
    """The oldest connection makes room for a new one, or idle ones could fail the liveness probe."""

    def __init__(self, get: Callable[[str], Awaitable[tuple[int, str]]]) -> None:
        """`get` takes a path, and gives a status and a text."""

        async def answer(request: web.BaseRequest) -> web.Response:
            status, text = await get(request.path) if request.method in ("GET", "HEAD") else (405, "use GET\n")
            response = web.Response(status=status, text=text)
            response.force_close()
            return response

        super().__init__(answer, logger=logger, access_log=None, auto_decompress=False)
        self._open: dict[web.RequestHandler, tuple[asyncio.Transport, asyncio.TimerHandle]] = {}  # oldest first

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._open) >= _MAX_CONNECTIONS:
            self._drop(next(iter(self._open)))
        self._open[handler] = transport, self._loop.call_later(_CONNECTION_TIMEOUT_S, self._drop, handler)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._drop(handler)

    def _drop(self, handler: web.RequestHandler) -> None:
        if handler in self._open:
            transport, timer = self._open.pop(handler)
            timer.cancel()
            transport.abort()  # closing would keep an unread page for as long as its client stays
