"""One gRPC call on a connection of the ngh2 transport."""

import asyncio
from functools import partial
from typing import Protocol

import ngh2

from trimaran.gateway.access.callers import STRANGER
from trimaran.gateway.access_log import Visit
from trimaran.gateway.aside import HEAVY_BYTES, Aside
from trimaran.gateway.compression import WINDOW_BITS, compress, decompress
from trimaran.gateway.core import Gateway
from trimaran.gateway.grpc.framing import PREFIX, MessageReader, parse_timeout_s, status_fields, too_large
from trimaran.gateway.grpc.rpc import CONGESTED_BYTES, Rpc
from trimaran.gateway.grpc.servicer import Servicer
from trimaran.gateway.limits import too_slow
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.errors import CANCELLED, Code, Failure, ServingError, invalid
from trimaran.model.options import GrpcOptions
from trimaran.model.tensor import Payload

_ACKNOWLEDGED_BYTES = 1024 * 1024  # at a time, while a large message arrives
_LEAST_COMPRESSED_BYTES = 256
_PROBE_PATIENCE_S = 5  # anyone may open these calls, by the thousand

_HEADERS = [
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
]
_OK = [(b"grpc-status", b"0")]
_DEADLINE_EXCEEDED = ServingError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded")


class _Connection(Protocol):
    """What a stream needs of its connection."""

    h2: ngh2.Connection
    gateway: Gateway
    servicer: Servicer
    peer: str
    refusal: str  # for every call but probes
    options: GrpcOptions
    loop: asyncio.AbstractEventLoop
    congested: set["Ngh2Stream"]

    def flush_soon(self) -> None: ...


class Ngh2Stream:
    """Implements `rpc.Stream`."""

    __slots__ = (
        "_aside",
        "_charged_bytes",
        "_connection",
        "_deadline",
        "_encoding",
        "_has_ended",
        "_id",
        "_is_paused",
        "_reader",
        "_rpc",
        "_unacknowledged_bytes",
        "_waited_s",
        "caller",
        "headers",
        "max_message_bytes",
        "visit",
    )
    protocol = "GRPC"

    def __init__(self, connection: _Connection, stream_id: int, headers: dict[bytes, bytes]) -> None:
        self.headers = headers
        self.caller = STRANGER
        self.visit: Visit | None = None
        self.max_message_bytes = connection.options.max_message_bytes
        self._connection = connection
        self._id = stream_id
        self._rpc: Rpc | None = None  # None once the call is over
        self._reader: MessageReader | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._encoding: bytes | None = None  # of our messages; None until our headers are sent
        self._is_paused = False
        self._has_ended = False  # the client's side has, and the call has not heard yet
        self._unacknowledged_bytes = self._charged_bytes = 0
        self._waited_s = 0  # for the message that is due; -1 while none is
        self._aside: Aside | None = None  # it is decompressing a message, which the rest wait for

    # For the connection.

    @property
    def is_over(self) -> bool:
        return self._rpc is None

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
            self._rpc = self._connection.servicer.open(headers.pop(b":path", b""), self, self._connection.refusal)
        except ngh2.StreamProtocolError:
            pass  # the client has reset it already
        except Exception as error:
            self.headers = {}
            self._send_status(as_serving_error(error).failure)

    def receive(self, data: bytes, is_last: bool) -> None:
        self._unacknowledged_bytes += len(data)
        self._has_ended = is_last
        if self._rpc is None:
            self._acknowledge()
            return
        if self._reader is None:
            size_bytes = len(data) - PREFIX.size
            is_one_plain_message = is_last and size_bytes >= 0 and PREFIX.unpack_from(data) == (0, size_bytes)
            if is_one_plain_message and size_bytes <= self.max_message_bytes:
                self._deliver_only(self._rpc, data[PREFIX.size :])
                return
            arena = self._connection.gateway.arena if self._rpc.carries_tensors else None
            self._reader = MessageReader(self.max_message_bytes, arena)
        if self._reader.feed(data) or is_last or self._unacknowledged_bytes >= _ACKNOWLEDGED_BYTES:
            self._deliver()
        else:
            self._charge()

    def tick(self) -> None:
        """A second has passed."""
        rpc, limits = self._rpc, self._connection.gateway.limits
        if rpc is None or self._is_paused or self._aside:
            return
        if (self._reader and self._reader.is_midway) or (self._waited_s >= 0 and not rpc.is_streaming):
            self._waited_s += 1
            if self._waited_s > limits.receive_timeout_s:
                self._fail(ServingError(Code.DEADLINE_EXCEEDED, too_slow(limits)))
            elif self.caller is STRANGER and self._waited_s > _PROBE_PATIENCE_S:
                self._fail(ServingError(Code.DEADLINE_EXCEEDED, f"a probe must arrive within {_PROBE_PATIENCE_S} s"))

    def cancel(self) -> None:
        if rpc := self._end():
            if self.visit:
                self.visit.end_grpc(CANCELLED, self.caller.tenant)
            rpc.cancelled()

    def shut_down(self) -> None:
        if self._rpc:
            self._rpc.shut_down()

    def check_drained(self) -> None:
        if self._rpc and self._connection.h2.queued_body_size(self._id) < CONGESTED_BYTES:
            self._connection.congested.discard(self)
            self._rpc.drained()

    # For the servicer.

    @property
    def peer(self) -> str:
        return self._connection.peer

    @property
    def is_congested(self) -> bool:
        if (
            self._rpc is None
            or self._encoding is None
            or self._connection.h2.queued_body_size(self._id) < CONGESTED_BYTES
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
        self._connection.loop.call_soon(self._catch_up)

    def _catch_up(self) -> None:
        self._deliver()
        self._connection.flush_soon()  # the client may be waiting for the window that this has opened

    def _deliver_only(self, rpc: Rpc, message: bytes) -> None:
        """The short way, for the usual call."""
        self._acknowledge()
        self._has_ended, self._waited_s = False, -1
        try:
            rpc.receive(message)
            rpc.half_closed()
        except Exception as error:
            self._fail(error)

    def _deliver(self) -> None:
        reader = self._reader
        try:
            while reader and self._rpc and not (self._is_paused or self._aside):
                if message := reader.next_message():
                    self._waited_s = -1
                    self._charge()
                    if self._rpc:
                        self._pass_on(self._rpc, *message)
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
        self._charge()

    def _pass_on(self, rpc: Rpc, is_compressed: int, message: bytes | memoryview) -> None:
        if isinstance(message, memoryview):
            rpc.receive_shared(message)
        elif (plain := self._decompress(message) if is_compressed else message) is not None:
            rpc.receive(plain)

    def _charge(self) -> None:
        budget, size_bytes = self._connection.gateway.budget, self._reader.buffered_bytes if self._reader else 0
        old_bytes, self._charged_bytes = self._charged_bytes, size_bytes
        if not budget.change(old_bytes, size_bytes):
            self._fail(budget.refusal(size_bytes))

    def _decompress(self, message: bytes) -> bytes | None:
        """None for a large one, which is delivered later."""
        encoding, budget = self.headers.get(b"grpc-encoding", b""), self._connection.gateway.budget
        if encoding not in WINDOW_BITS:
            problem = f"the message is compressed with '{encoding.decode('latin-1')}'; use gzip or deflate"
            raise ServingError(Code.UNIMPLEMENTED, problem)
        inflate = partial(decompress, message, encoding)
        plain = inflate(min(self.max_message_bytes, HEAVY_BYTES)) if len(message) <= HEAVY_BYTES else None
        if plain is None:
            work = partial(inflate, min(self.max_message_bytes, budget.most_bytes))
            self._aside = Aside(budget, len(message), work, self._decompressed, self._fail)
        return plain

    def _decompressed(self, message: bytes | None) -> None:
        self._aside, budget = None, self._connection.gateway.budget
        if message is None:
            is_over_budget = budget.most_bytes < self.max_message_bytes
            raise budget.refusal(budget.most_bytes + 1) if is_over_budget else too_large(self.max_message_bytes)
        if self._rpc:
            self._rpc.receive(message)
            self._catch_up()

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
        if self.visit:
            self.visit.end_grpc(failure, self.caller.tenant)
        if self._deadline:
            self._deadline.cancel()
        status = (
            status_fields(Failure(failure.code, self._connection.gateway.redact(failure.message))) if failure else _OK
        )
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
            if self._reader:
                self._reader = None
                self._charge()
                if self._aside:
                    self._aside.abandon()
            self._connection.congested.discard(self)
            self._acknowledge()
        return rpc
