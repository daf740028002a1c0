"""An HTTP request, whole and while it arrives."""

from msgspec import Struct

from trimaran.gateway.access.callers import STRANGER, Caller
from trimaran.gateway.limits import SMALL_PIECE_BYTES

JSON_LENGTH = b"inference-header-content-length"
_ENCODINGS = frozenset([b"content-encoding", b"transfer-encoding", b"upgrade"])


class HttpRequest(Struct, gc=False):
    """Requests with the same head share their `headers` and `fields`, so nobody may change those."""

    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # by lower-case name
    fields: list[tuple[bytes, bytes]]  # as they came
    body: bytes = b""
    keep_alive: bool = True
    caller: Caller = STRANGER  # the router sets it
    has_chunks: bool = True  # HTTP/1.0, which nginx speaks by default, has none
    shared_body: memoryview | None = None  # in place of `body`, if it `carries_tensors` and the arena had room

    @property
    def size_bytes(self) -> int:
        return len(self.shared_body or self.body)

    @property
    def carries_tensors(self) -> bool:
        """Whether it is an inference request whose body, of a stated length, holds binary tensors as they are."""
        is_inference = self.target.startswith(b"/v2/models/") and self.target.endswith(b"/infer")
        return is_inference and JSON_LENGTH in self.headers and _ENCODINGS.isdisjoint(self.headers)

    @property
    def stated_bytes(self) -> int:
        """Its Content-Length, which the parser has checked."""
        return int(self.headers.get(b"content-length", b"").lstrip(b"0").strip() or 0)


class Arrival:
    """What has come of a request so far."""

    __slots__ = ("age_s", "body_bytes", "fields", "head", "is_screened", "pieces", "target")

    def __init__(self) -> None:
        self.target = b""
        self.fields: list[tuple[bytes, bytes]] = []
        self.head: HttpRequest | None = None  # once the headers are complete
        self.is_screened = False
        self.pieces: list[bytes | bytearray] = []
        self.body_bytes = 0
        self.age_s = 0

    @property
    def head_bytes(self) -> int:
        return len(self.target) + sum([len(name) + len(value) + 4 for name, value in self.fields])

    def move_to(self, room: memoryview) -> None:
        """What has come of the body goes there, and so will the rest."""
        assert self.head
        room[: self.body_bytes] = b"".join(self.pieces)
        self.head.shared_body, self.pieces = room, []

    def add(self, piece: bytes) -> None:
        pieces, start = self.pieces, self.body_bytes
        self.body_bytes += len(piece)
        if self.head and (shared := self.head.shared_body):
            shared[start : self.body_bytes] = piece
        elif not pieces or len(piece) >= SMALL_PIECE_BYTES:
            pieces.append(piece)
        elif type(pieces[-1]) is bytearray:
            pieces[-1] += piece
        else:
            pieces.append(bytearray(piece))
