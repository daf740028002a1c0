"""gRPC's Health/Watch. It needs no credential and stays open, so a watcher costs no work and their number is bound."""

import asyncio
from collections.abc import Awaitable, Callable

from grpc_health.v1 import health_pb2

from trimaran.gateway.grpc.methods import INFERENCE
from trimaran.gateway.grpc.rpc import Rpc, Stream, not_one_request, parse
from trimaran.model.errors import Code, ServingError, unavailable
from trimaran.wire.tasks import spawn

_POLL_INTERVAL_S = 1


def require_known_service(request: health_pb2.HealthCheckRequest) -> None:
    if request.service not in ("", INFERENCE):
        raise ServingError(Code.NOT_FOUND, f"there is no service '{request.service}'; leave the name empty")


class Watchers:
    """One poll serves them all. Past `limit`, the oldest makes room for the next."""

    def __init__(self, check: Callable[[], Awaitable[health_pb2.HealthCheckResponse]], limit: int) -> None:
        self._check = check
        self._limit = limit
        self._streams: dict[Stream, None] = {}  # oldest first
        self._answer: bytes | None = None
        self._is_polling = False

    def add(self, stream: Stream) -> None:
        if len(self._streams) >= self._limit:
            self.discard(oldest := next(iter(self._streams)))
            oldest.finish(unavailable(f"health has its limit of {self._limit} watchers (--max-connections)").failure)
        self._streams[stream] = None
        if self._answer is not None:
            stream.send([self._answer])
        if not self._is_polling:
            self._is_polling = True
            spawn(self._poll())

    def discard(self, stream: Stream) -> None:
        self._streams.pop(stream, None)

    async def _poll(self) -> None:
        try:
            while self._streams:
                if (answer := (await self._check()).SerializeToString()) != self._answer:
                    self._answer = answer
                    for stream in self._streams:
                        stream.send([answer])
                await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            self._answer, self._is_polling = None, False


class Watch(Rpc):
    """Answers again whenever the answer changes."""

    __slots__ = ("_has_request", "_stream", "_watchers")

    def __init__(self, watchers: Watchers, stream: Stream) -> None:
        self._watchers = watchers
        self._stream = stream
        self._has_request = False

    def receive(self, message: bytes) -> None:
        if self._has_request:
            raise not_one_request()
        self._has_request = True
        require_known_service(parse(health_pb2.HealthCheckRequest, message))
        self._stream.headers = {}  # they may be large, and nothing reads them again
        self._watchers.add(self._stream)

    def half_closed(self) -> None:
        if not self._has_request:
            raise not_one_request()

    def cancelled(self) -> None:
        self._watchers.discard(self._stream)

    def shut_down(self) -> None:
        self.cancelled()
        self._stream.finish(unavailable("Server is stopping").failure)
