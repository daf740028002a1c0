"""One HTTP/1.1 connection. httptools parses; requests are answered one at a time, in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Protocol, cast

import httptools
import msgspec
from msgspec import Struct

from trimaran.gateway.connections import LINGER_S, Connections
from trimaran.gateway.plans import LARGEST_KEPT_HEAD_BYTES, Memo
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.errors import Code, Failure
from trimaran.model.options import Listener
from trimaran.model.tensor import BULK_BYTES, Payload

JSON = b"Content-Type: application/json\r\n"

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_USUAL_HEAD = b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b"
_KEPT_ALIVE_HEAD = b"HTTP/1.1 200 OK\r\n%bConnection: keep-alive\r\nContent-Length: %d\r\n\r\n%b"
_STATUSES = {
    Code.NOT_FOUND: 404,
    Code.PERMISSION_DENIED: 403,
    Code.INTERNAL: 500,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
}
_UNUSUAL_HEADERS = frozenset([b"expect", b"transfer-encoding", b"upgrade"])
_MOST_HEAD_BYTES = 64 * 1024
# Reading stops at either of these, and no sooner: only a socket that is read tells that its client has gone.
_MOST_PIPELINED, _LARGEST_PIPELINED_BYTES = 16, 1024 * 1024
# On a connection that looks idle when the server stops, a request may be on its way.
_IDLE_GRACE_S = 0.5


class HttpRequest(Struct, gc=False):
    """Requests with the same head share their `headers` and `fields`, so nobody may change those."""

    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # by lower-case name
    fields: list[tuple[bytes, bytes]]  # as they came
    body: bytes = b""
    keep_alive: bool = True


# By a request's head and its whole size: what the parser made of that head.
_Heads = Memo[tuple[bytes, int], tuple[bytes, bytes, dict[bytes, bytes], list[tuple[bytes, bytes]]]]


class Exchange(Protocol):
    """A request that is being answered."""

    def abandon(self) -> None:
        """The client has gone."""

    def drained(self) -> None:
        """The connection is no longer congested."""


# Answers the request on the connection, now or later, or raises ServingError.
Handler = Callable[["HttpConnection", HttpRequest], None]


async def listen(listener: Listener, handler: Handler, max_body_bytes: int) -> Callable[[], Awaitable[None]]:
    """Returns the function that drains the port."""
    connections, heads = Connections(), _Heads()
    await connections.listen(listener, lambda: HttpConnection(connections, heads, handler, max_body_bytes))
    return connections.drain


def too_large(max_body_bytes: int) -> str:
    return (
        f"Request size exceeds the maximum allowed value of {max_body_bytes} bytes; "
        "use --http-max-input-size to increase the limit"
    )


class HttpConnection(asyncio.Protocol):
    def __init__(self, connections: Connections, heads: _Heads, handler: Handler, max_body_bytes: int) -> None:
        self.exchange: Exchange | None = None  # set by a handler that wants to hear of the connection
        self.is_congested = False
        self._connections = connections
        self._heads = heads
        self._handler = handler
        self._max_body_bytes = max_body_bytes
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)

        # The request that is arriving.
        self._is_midway = False
        self._key: tuple[bytes, int] | None = None  # in `_heads`, if it is all in the data that is being parsed
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._body_bytes = 0
        self._head_bytes = 0

        self._current: HttpRequest | None = None
        self._pipelined: deque[HttpRequest] = deque()
        self._rejection: tuple[int, str] | None = None  # the last answer, after those that are owed
        self._has_chunks = True
        self._is_shutting_down = False

    # Answering.

    def reply(self, status: int, headers: bytes = b"", body: bytes = b"") -> None:
        head = self._head(status, headers, len(body))
        self._write([head] if self._current and self._current.method == b"HEAD" else [head, body])
        self._answered()

    def reply_in_pieces(self, headers: bytes, pieces: list[Payload], size_bytes: int) -> None:
        request = self._current
        is_usual = request and request.keep_alive and not (self._is_shutting_down or self._pipelined or self._rejection)
        if not (request and is_usual and size_bytes < BULK_BYTES):
            self._write([self._head(200, headers, size_bytes), *pieces])
            self._answered()
            return
        head = _KEPT_ALIVE_HEAD if b"connection" in request.headers else _USUAL_HEAD
        self._current = self.exchange = None
        if not self._transport.is_closing():
            self._transport.write(head % (headers, size_bytes, b"".join(pieces)))

    def reply_error(self, status: int, message: str) -> None:
        self.reply(status, JSON, msgspec.json.encode({"error": message}))

    def fail(self, failure: Failure) -> None:
        self.reply_error(_STATUSES.get(failure.code, 400), failure.message)

    def begin_chunks(self, headers: bytes) -> None:
        """HTTP/1.0, which nginx speaks by default, has no chunks: there the answer ends with the connection."""
        self._has_chunks = not self._parser or self._parser.get_http_version() != "1.0"
        if self._has_chunks:
            headers += b"Transfer-Encoding: chunked\r\n"
        elif self._current:
            self._current.keep_alive = False
        self._write([_STATUS_LINES[200], headers, b"Connection: close\r\n\r\n" if self._is_last() else b"\r\n"])

    def send_chunk(self, data: bytes) -> None:
        """An empty chunk ends the answer."""
        self._write([b"%x\r\n%b\r\n" % (len(data), data) if self._has_chunks else data])
        if not data:
            self._answered()

    def _head(self, status: int, headers: bytes, size_bytes: int) -> bytes:
        if self._is_last():
            headers += b"Connection: close\r\n"
        elif self._current and b"connection" in self._current.headers:
            headers += b"Connection: keep-alive\r\n"  # an HTTP/1.0 client must be told
        return b"%b%bContent-Length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, size_bytes)

    def _is_last(self) -> bool:
        return not (self._current and self._current.keep_alive) or (self._is_shutting_down and not self._pipelined)

    def _write(self, pieces: list[Payload]) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(pieces)

    def _answered(self) -> None:
        is_last = self._is_last()
        self._current = self.exchange = None
        if is_last:
            self._close()
        elif self._pipelined or self._rejection:
            self._loop.call_soon(self._advance)

    def _handle(self, request: HttpRequest) -> None:
        self._current = request
        try:
            self._handler(self, request)
        except Exception as error:
            self.fail(as_serving_error(error).failure)

    def _advance(self) -> None:
        if self._current or self.is_congested or self._transport.is_closing():
            return
        if self._pipelined:
            request = self._pipelined.popleft()
            if not self._pipelined:
                self._transport.resume_reading()
            self._handle(request)
        elif self._rejection:
            self.reply_error(*self._rejection)

    def _close(self) -> None:
        self._parser = None
        self._pipelined.clear()
        if self._rejection and not self._transport.is_closing():
            self._rejection = None
            self._transport.write_eof()
            self._loop.call_later(LINGER_S, self._transport.close)
        else:
            self._transport.close()

    def _reject(self, status: int, message: str) -> None:
        """Refuse the request that is arriving, and whatever follows it."""
        if self._parser is not None:
            self._parser, self._rejection, self._body = None, (status, message), []
            self._advance()

    # httptools calls these.

    def on_message_begin(self) -> None:
        self._is_midway = True

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        self._headers = headers = {name.lower(): value for name, value in self._fields}
        self._head_bytes = 0
        if b"expect" in headers and not self._current and not self._pipelined:
            if int(headers.get(b"content-length", 0)) > self._max_body_bytes:
                self._reject(400, too_large(self._max_body_bytes))
            elif self._parser and not self._parser.should_upgrade():
                self._write([b"HTTP/1.1 100 Continue\r\n\r\n"])

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        self._body.append(piece)
        self._body_bytes += len(piece)
        if self._body_bytes > self._max_body_bytes:
            self._reject(400, too_large(self._max_body_bytes))

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser is None or parser.should_upgrade():
            return
        body = b"".join(self._body)
        request = HttpRequest(
            parser.get_method(), self._target, self._headers, self._fields, body, parser.should_keep_alive()
        )
        key, self._key, self._is_midway = self._key, None, False
        is_plain = request.keep_alive and _UNUSUAL_HEADERS.isdisjoint(self._headers)
        if key and is_plain and len(key[0]) + len(body) == key[1]:
            self._heads.keep(key, (request.method, request.target, request.headers, request.fields))
        self._target, self._fields, self._body, self._body_bytes = b"", [], [], 0
        if self._current or self._pipelined or self.is_congested:
            self._pipelined.append(request)
            if len(self._pipelined) >= _MOST_PIPELINED or len(body) > _LARGEST_PIPELINED_BYTES:
                self._transport.pause_reading()
        else:
            self._handle(request)

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        parser = self._parser
        if parser is None:
            return
        if not (self._is_midway or self._current or self._pipelined or self.is_congested):
            head_bytes = data.find(b"\r\n\r\n", 0, LARGEST_KEPT_HEAD_BYTES) + 4
            key = (data[:head_bytes], len(data))
            if known := self._heads.get(key):
                self._handle(HttpRequest(*known, data[head_bytes:]))
                return
            self._key = key
        self._head_bytes += len(data)
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(parser, data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._reject(
                400, f"the request is not valid HTTP/1.1 ({error}); gRPC has a port of its own, and TLS is off"
            )
        self._key = None
        if self._head_bytes > _MOST_HEAD_BYTES:
            self._reject(431, f"the request's headers are larger than {_MOST_HEAD_BYTES} bytes")

    def _decline_upgrade(self, parser: httptools.HttpRequestParser, rest: bytes) -> None:
        """Java and curl offer HTTP/2. The parser stops at such an offer, so it gets the request again without it."""
        if b"upgrade" not in self._headers:
            self._reject(405, "Method Not Allowed")
        if self._parser is None:
            return
        fields = [b"%b: %b\r\n" % field for field in self._fields if field[0].lower() != b"upgrade"]
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (parser.get_method(), self._target, b"".join(fields))
        self._parser, self._target, self._fields, self._key = httptools.HttpRequestParser(self), b"", [], None
        self.data_received(head + rest)

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        if self.exchange:
            self.exchange.drained()
        self._loop.call_soon(self._advance)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None
        self._connections.remove(self)
        if self.exchange:
            self.exchange.abandon()
            self.exchange = None

    def shut_down(self) -> None:
        self._is_shutting_down = True
        self._loop.call_later(_IDLE_GRACE_S, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not (self._current or self._pipelined or self._is_midway):
            self._transport.close()
