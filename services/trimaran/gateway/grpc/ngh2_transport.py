"""gRPC over libnghttp2, in callbacks on the event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

import ngh2
from ngh2 import DataReceived, RequestReceived, Setting, StreamClosed

from trimaran.gateway.compression import WINDOW_BITS, compress, decompress
from trimaran.gateway.connections import Connections
from trimaran.gateway.grpc.framing import PREFIX, MessageReader, parse_timeout_s, status_fields, too_large
from trimaran.gateway.grpc.rpc import Rpc
from trimaran.gateway.grpc.servicer import Servicer
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.errors import Code, Failure, ServingError, invalid
from trimaran.model.options import GrpcOptions, Listener
from trimaran.model.tensor import Payload

logger = logging.getLogger(__name__)

_MIB = 1024 * 1024
# Clients cancel calls as a matter of course, and the default takes a thousand cancellations for an attack.
_CONFIGURATION = ngh2.Configuration(auto_window_update=False, stream_reset_rate_limit=(100_000, 10_000))
_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: 10_000,
    Setting.INITIAL_WINDOW_SIZE: 8 * _MIB,
    Setting.MAX_FRAME_SIZE: 4 * _MIB,
}
# Far above a stream's window, so that streams that we have paused leave room for the others.
_CONNECTION_WINDOW_BYTES = 1024 * _MIB
_ACKNOWLEDGED_BYTES = _MIB  # at a time, while a large message arrives
_CONGESTED_BYTES = 256 * 1024
# Every connection reads into this, as ngh2 copies what it keeps.
_RECEIVED = memoryview(bytearray(256 * 1024))
_LEAST_COMPRESSED_BYTES = 256
_GOAWAY_PING, _KEEPALIVE_PING = b"go away?", b"alive?  "
_GOAWAY_PATIENCE_S = 1

_HEADERS = [
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
]
_OK = [(b"grpc-status", b"0")]
_DEADLINE_EXCEEDED = ServingError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded")


async def listen(listener: Listener, servicer: Servicer, options: GrpcOptions) -> Callable[[], Awaitable[None]]:
    """Returns the function that drains the port."""
    connections = Connections()
    await connections.listen(listener, lambda: _Connection(connections, servicer, options))
    return connections.drain


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, connections: Connections, servicer: Servicer, options: GrpcOptions) -> None:
        self.h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.servicer = servicer
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.streams: dict[int, _Stream] = {}
        self.congested: set[_Stream] = set()
        self._connections = connections
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._flush_is_due = False
        self._can_write = True
        self._is_shutting_down = False
        self._has_said_goodbye = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.h2.initiate_connection(_SETTINGS)
        self.h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self.flush_soon()
        self._set_timer("keepalive", self.options.keepalive_time_ms, self._ping)
        self._set_timer("age", self.options.max_connection_age_ms, self._retire)
        self._connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _RECEIVED

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self.h2.receive_data(_RECEIVED[:nbytes])
            self._handle(self.h2.events())
        except ngh2.NGH2Error as error:
            self._abort(error)
        if self.h2.want_write or self.congested or self._has_said_goodbye:
            self.flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in self._timers.values():
            timer.cancel()
        while self.streams:
            self.streams.popitem()[1].cancel()
        self._connections.remove(self)

    def pause_writing(self) -> None:
        self._can_write = False

    def resume_writing(self) -> None:
        self._can_write = True
        self.flush_soon()

    def _handle(self, events: list[Any]) -> None:
        streams = self.streams
        for event in events:
            kind = type(event)
            if kind is RequestReceived:
                stream = streams[event.stream_id] = _Stream(self, event.stream_id, dict(event.headers))
                stream.open()
                if event.end_stream:
                    stream.receive(b"", True)
            elif kind is DataReceived:
                streams[event.stream_id].receive(event.data, event.end_stream)
            elif kind is StreamClosed:
                if closed := streams.pop(event.stream_id, None):
                    closed.cancel()
            elif kind is ngh2.TrailersReceived:
                streams[event.stream_id].receive(b"", True)
            elif kind is ngh2.PingAcknowledged:
                if event.opaque_data == _GOAWAY_PING:
                    self._say_goodbye()
                else:
                    self._set_timer("keepalive", self.options.keepalive_time_ms, self._ping)
            elif kind is ngh2.ConnectionClosed:
                self._has_said_goodbye = True
                while streams:
                    streams.popitem()[1].cancel()

    def flush_soon(self) -> None:
        """At the end of this turn of the event loop, so that many answers leave in one write."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        h2, transport = self.h2, self._transport
        if transport.is_closing():
            return
        try:
            # What the socket cannot take stays queued by stream, which is how a stream learns that it is congested.
            while self._can_write and (data := h2.data_to_send(_MIB)):
                transport.write(data)
            self._handle(h2.events())
            if self.congested:
                for stream in list(self.congested):
                    stream.check_drained()
        except ngh2.NGH2Error as error:
            self._abort(error)
        if self._has_said_goodbye and not self.streams and self._can_write:
            transport.close()

    def _abort(self, why: object) -> None:
        logger.debug("closing a gRPC connection: %s", why)
        while self.streams:
            self.streams.popitem()[1].cancel()
        self._transport.abort()

    # Keepalive, ageing and shutdown.

    def _set_timer(self, name: str, delay_ms: float, callback: Callable[[], None]) -> None:
        """A delay of 0 means never."""
        if previous := self._timers.pop(name, None):
            previous.cancel()
        if delay_ms:
            self._timers[name] = self.loop.call_later(delay_ms / 1000, self._guarded, callback)

    def _guarded(self, callback: Callable[[], None]) -> None:
        try:
            callback()
            self.flush_soon()
        except ngh2.NGH2Error as error:
            self._abort(error)

    def _ping(self) -> None:
        if self.streams or self.options.keepalive_without_calls:
            self.h2.ping(_KEEPALIVE_PING)
            self._set_timer("keepalive", self.options.keepalive_timeout_ms, lambda: self._abort("no answer to a ping"))
        else:
            self._set_timer("keepalive", self.options.keepalive_time_ms, self._ping)

    def _retire(self) -> None:
        self._set_timer("age", self.options.max_connection_age_grace_ms, lambda: self._abort("it is too old"))
        self._go_away()

    def shut_down(self) -> None:
        for stream in list(self.streams.values()):
            stream.shut_down()
        self._guarded(self._go_away)

    def _go_away(self) -> None:
        """Calls that are on their way are still served: the last GOAWAY follows a round trip after the first."""
        if not self._is_shutting_down:
            self._is_shutting_down = True
            self.h2.send_shutdown_notice()
            self.h2.ping(_GOAWAY_PING)
            self._set_timer("goodbye", _GOAWAY_PATIENCE_S * 1000, self._say_goodbye)

    def _say_goodbye(self) -> None:
        if not self._has_said_goodbye:
            self._has_said_goodbye = True
            self.h2.send_goaway()


class _Stream:
    """Implements `rpc.Stream`."""

    __slots__ = (
        "_connection",
        "_deadline",
        "_encoding",
        "_has_ended",
        "_id",
        "_is_paused",
        "_reader",
        "_rpc",
        "_unacknowledged_bytes",
        "headers",
    )

    def __init__(self, connection: _Connection, stream_id: int, headers: dict[bytes, bytes]) -> None:
        self.headers = headers
        self._connection = connection
        self._id = stream_id
        self._rpc: Rpc | None = None  # None once the call is over
        self._reader: MessageReader | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._encoding: bytes | None = None  # of our messages; None until our headers are sent
        self._is_paused = False
        self._has_ended = False  # the client's side has, and the call has not heard yet
        self._unacknowledged_bytes = 0

    # For the connection.

    def open(self) -> None:
        headers = self.headers
        try:
            if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                self._connection.h2.send_response(self._id, [(b":status", b"415")], end_stream=True)
                return
            if timeout := headers.get(b"grpc-timeout"):
                self._deadline = self._connection.loop.call_later(
                    parse_timeout_s(timeout), self._fail, _DEADLINE_EXCEEDED
                )
            self._rpc = self._connection.servicer.open(headers.pop(b":path", b""), self)
        except ngh2.StreamProtocolError:
            pass  # the client has reset it already
        except ServingError as error:
            self._send_status(error.failure)

    def receive(self, data: bytes, is_last: bool) -> None:
        self._unacknowledged_bytes += len(data)
        self._has_ended = is_last
        if self._rpc is None:
            self._acknowledge()
            return
        if self._reader is None:
            size_bytes = len(data) - PREFIX.size
            is_one_plain_message = is_last and size_bytes >= 0 and PREFIX.unpack_from(data) == (0, size_bytes)
            if is_one_plain_message and size_bytes <= self._connection.options.max_message_bytes:
                self._deliver_only(self._rpc, data[PREFIX.size :])
                return
            self._reader = MessageReader(self._connection.options.max_message_bytes)
        if self._reader.feed(data) or is_last or self._unacknowledged_bytes >= _ACKNOWLEDGED_BYTES:
            self._deliver()

    def cancel(self) -> None:
        if rpc := self._end():
            rpc.cancelled()

    def shut_down(self) -> None:
        if self._rpc:
            self._rpc.shut_down()

    def check_drained(self) -> None:
        if self._rpc and self._connection.h2.queued_body_size(self._id) < _CONGESTED_BYTES:
            self._connection.congested.discard(self)
            self._rpc.drained()

    # For the servicer.

    @property
    def is_congested(self) -> bool:
        if (
            self._rpc is None
            or self._encoding is None
            or self._connection.h2.queued_body_size(self._id) < _CONGESTED_BYTES
        ):
            return False
        self._connection.congested.add(self)
        return True

    def send(self, pieces: list[Payload]) -> None:
        if self._rpc is None:
            return
        connection = self._connection
        size_bytes = sum(map(len, pieces))
        try:
            if self._encoding is None:
                self._send_headers()
            if self._encoding and size_bytes >= _LEAST_COMPRESSED_BYTES:
                compressed = compress(b"".join(pieces), self._encoding)
                connection.h2.send_data(self._id, PREFIX.pack(1, len(compressed)) + compressed)
            else:
                connection.h2.send_data(self._id, b"".join([PREFIX.pack(0, size_bytes), *pieces]))
        except ngh2.NGH2Error:
            return  # the stream or the connection is closed, and its event is on the way
        connection.flush_soon()

    def finish(self, failure: Failure | None = None) -> None:
        if self._end():
            self._send_status(failure)

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False
        self._connection.loop.call_soon(self._deliver)
        self._connection.flush_soon()

    def _deliver_only(self, rpc: Rpc, message: bytes) -> None:
        """The short way, for the usual call."""
        self._acknowledge()
        self._has_ended = False
        try:
            rpc.receive(message)
            rpc.half_closed()
        except Exception as error:
            self._fail(error)

    def _deliver(self) -> None:
        reader = self._reader
        try:
            while reader and self._rpc and not self._is_paused:
                if message := reader.next_message():
                    self._rpc.receive(self._decompress(message[1]) if message[0] else message[1])
                    continue
                self._acknowledge()
                if self._has_ended:
                    self._has_ended = False
                    if reader.is_midway:
                        raise invalid("the request ends in the middle of a message")
                    self._rpc.half_closed()
                break
        except Exception as error:
            self._fail(error)

    def _decompress(self, message: bytes) -> bytes:
        encoding, most_bytes = self.headers.get(b"grpc-encoding", b""), self._connection.options.max_message_bytes
        if encoding not in WINDOW_BITS:
            problem = f"the message is compressed with '{encoding.decode('latin-1')}'; use gzip or deflate"
            raise ServingError(Code.UNIMPLEMENTED, problem)
        plain = decompress(message, encoding, most_bytes)
        if plain is None:
            raise too_large(most_bytes)
        return plain

    def _acknowledge(self) -> None:
        """Let the client send as much again. Even a closed stream's bytes count against the connection's window."""
        size_bytes, self._unacknowledged_bytes = self._unacknowledged_bytes, 0
        if size_bytes:
            try:
                self._connection.h2.acknowledge_received_data(size_bytes, self._id)
            except ngh2.NGH2Error:
                return  # the connection is closed

    def _send_headers(self) -> None:
        wants_gzip = self._connection.options.response_compression != "none"
        self._encoding = b"gzip" if wants_gzip and b"gzip" in self.headers.get(b"grpc-accept-encoding", b"") else b""
        headers = [*_HEADERS, (b"grpc-encoding", self._encoding)] if self._encoding else _HEADERS
        self._connection.h2.send_response(self._id, headers)

    def _send_status(self, failure: Failure | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        status = status_fields(failure) if failure else _OK
        try:
            if self._encoding is None:
                self._connection.h2.send_response(self._id, _HEADERS + status, end_stream=True)
            else:
                self._connection.h2.send_trailers(self._id, status)
        except ngh2.NGH2Error:
            return  # as in `send`
        self._connection.flush_soon()

    def _fail(self, error: Exception) -> None:
        if rpc := self._end():
            self._send_status(as_serving_error(error).failure)
            rpc.cancelled()

    def _end(self) -> Rpc | None:
        """Returns the call, unless it was over already."""
        rpc, self._rpc = self._rpc, None
        if rpc is not None:
            if self._deadline:
                self._deadline.cancel()
            self._reader = None
            self._connection.congested.discard(self)
            self._acknowledge()
        return rpc
