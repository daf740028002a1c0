"""gRPC's own layer above HTTP/2, with no I/O: message framing, timeouts and status."""

import struct
from collections import deque
from collections.abc import Iterable
from urllib.parse import quote

from trimaran.model.errors import Code, Failure, ServingError, invalid
from trimaran.wire.shared_memory.arena import Arena

PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its size
# Smaller pieces are joined as they come, since an object for each would take more memory than they hold.
SMALL_PIECE_BYTES = 2048

_TIMEOUT_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
# Clients drop a call whose trailers pass 8 KiB, and with it the status.
_MAX_STATUS_BYTES = 7000


class MessageReader:
    """Cuts the bytes of a stream into messages."""

    def __init__(self, max_message_bytes: int, arena: Arena | None = None) -> None:
        self._max_message_bytes = max_message_bytes
        self._arena = arena
        self._shared: memoryview | None = None  # the room of the message that is due, which the pieces follow
        self._pieces: deque[bytes | bytearray | memoryview] = deque()
        self.buffered_bytes = 0
        self._prefix: tuple[int, int] | None = None

    @property
    def is_midway(self) -> bool:
        return bool(self.buffered_bytes or self._prefix)

    def feed(self, data: bytes | bytearray | memoryview) -> bool:
        """False if `next_message` surely has nothing new."""
        if (shared := self._shared) is not None and (start := self.buffered_bytes) < len(shared):
            self.buffered_bytes = end = start + len(data)
            if end <= len(shared):
                shared[start:end] = data
                return end == len(shared)
            shared[start:] = memoryview(data)[: len(shared) - start]
            self._pieces.append(memoryview(data)[len(shared) - start :])
            return True
        pieces = self._pieces
        if pieces and len(data) < SMALL_PIECE_BYTES:
            if type(pieces[-1]) is not bytearray:
                pieces.append(bytearray())
            pieces[-1] += data  # type: ignore[operator]
        elif data:
            pieces.append(data)
        self.buffered_bytes += len(data)
        return self._prefix is None or self.buffered_bytes >= self._prefix[1]

    def fill(self, pieces: Iterable[bytes], size_bytes: int) -> bool:
        """`feed` for pieces that all lie within a message in the arena. False, with none taken, for any others."""
        shared, end = self._shared, self.buffered_bytes
        if shared is None or end + size_bytes >= len(shared):
            return False
        for piece in pieces:
            start, end = end, end + len(piece)
            shared[start:end] = piece
        self.buffered_bytes = end
        return True

    def next_message(self) -> tuple[int, bytes | memoryview] | None:
        """Whether it is compressed, and its bytes, as a view if they lie in the arena. Raises ServingError."""
        if self._prefix is None:
            if self.buffered_bytes < PREFIX.size:
                return None
            self._prefix = PREFIX.unpack(self._take(PREFIX.size))
            self._find_room(*self._prefix)
        is_compressed, size_bytes = self._prefix
        if size_bytes > self._max_message_bytes:
            raise too_large(self._max_message_bytes)
        if self.buffered_bytes < size_bytes:
            return None
        self._prefix = None
        shared, self._shared = self._shared, None
        if shared is None:
            return is_compressed, self._take(size_bytes)
        self.buffered_bytes -= size_bytes
        return is_compressed, shared

    def _find_room(self, is_compressed: int, size_bytes: int) -> None:
        if self._arena and not is_compressed and size_bytes <= self._max_message_bytes:
            self._shared = self._arena.take(size_bytes)
            if self._shared is not None:
                pieces, self._pieces, self.buffered_bytes = self._pieces, deque(), 0
                for piece in pieces:
                    self.feed(piece)

    def _take(self, size_bytes: int) -> bytes:
        self.buffered_bytes -= size_bytes
        if not self.buffered_bytes:
            everything, self._pieces = self._pieces, deque()
            return b"".join(everything)
        taken = []
        while size_bytes:
            piece = self._pieces.popleft()
            if len(piece) > size_bytes:
                self._pieces.appendleft(memoryview(piece)[size_bytes:])
                piece = piece[:size_bytes]
            taken.append(piece)
            size_bytes -= len(piece)
        return b"".join(taken)


def too_large(max_message_bytes: int) -> ServingError:
    return ServingError(
        Code.RESOURCE_EXHAUSTED,
        f"Received message larger than max ({max_message_bytes} bytes); use --grpc-max-message-size to raise the limit",
    )


def parse_timeout_s(header: bytes) -> float:
    digits, unit = header[:-1], header[-1:]
    if not digits.isdigit() or len(digits) > 8 or unit not in _TIMEOUT_UNITS_S:
        raise invalid(f"the grpc-timeout header '{header.decode('latin-1')}' is not up to 8 digits and a unit")
    return int(digits) * _TIMEOUT_UNITS_S[unit]


def shorten(message: str) -> str:
    """Keeps both ends of a status message that is too long, as a traceback ends with its cause."""
    kept = len(message)
    shortened = message
    while len(quote(shortened, _UNESCAPED)) > _MAX_STATUS_BYTES:
        kept = min(kept * 3 // 4, _MAX_STATUS_BYTES)
        shortened = f"{message[: kept // 2]} [...] {message[-kept // 2 :]}"
    return shortened


def status_fields(failure: Failure) -> list[tuple[bytes, bytes]]:
    message = quote(shorten(failure.message), _UNESCAPED).strip(" ")  # HTTP/2 forbids space at either end
    return [(b"grpc-status", b"%d" % failure.code), (b"grpc-message", message.encode())]
