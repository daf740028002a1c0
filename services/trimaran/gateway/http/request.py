"""An HTTP request, whole and while it arrives."""

from msgspec import Struct

from trimaran.gateway.access.callers import STRANGER, Caller
from trimaran.gateway.limits import SMALL_PIECE_BYTES


class HttpRequest(Struct, gc=False):
    """Requests with the same head share their `headers` and `fields`, so nobody may change those."""

    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # by lower-case name
    fields: list[tuple[bytes, bytes]]  # as they came
    body: bytes = b""
    keep_alive: bool = True
    caller: Caller = STRANGER  # the router sets it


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

    def add(self, piece: bytes) -> None:
        pieces = self.pieces
        self.body_bytes += len(piece)
        if not pieces or len(piece) >= SMALL_PIECE_BYTES:
            pieces.append(piece)
        elif type(pieces[-1]) is bytearray:
            pieces[-1] += piece
        else:
            pieces.append(bytearray(piece))
