"""What crosses a link: its handshake, its frames, and the strings of a BYTES tensor."""

from contextlib import suppress
from itertools import cycle

import numpy as np
from msgspec import DecodeError, msgpack

from tests.parsers.targets import BINARY, Target, cut
from trimaran.model.errors import CANCELLED, ServingError
from trimaran.model.request import Request, Response, failed
from trimaran.model.signature import check_byte_size
from trimaran.model.tensor import Tensor, pack_strings, to_array
from trimaran.wire.links import handshake
from trimaran.wire.links.frames import FrameReader, FrameWriter
from trimaran.wire.messages import Cancel, Execute, Hello, Ownership
from trimaran.wire.security.credentials import Credentials


def check_strings(data):
    """The first byte is how many elements the shape calls for. Just what `pack_strings` can write is accepted."""
    count, packed = int.from_bytes(data[:1]), data[1:]
    strings, rest = [], packed
    while rest:
        end = 4 + int.from_bytes(rest[:4], "little")
        strings.append(rest[4:end])
        rest = rest[end:]
    is_sound = len(strings) == count and pack_strings(strings) == packed
    for payload in (packed, np.frombuffer(packed, np.uint8)):
        tensor = Tensor("t", "BYTES", (count,), payload)
        try:
            check_byte_size(tensor, "m")
        except ServingError:
            assert not is_sound
        else:
            assert is_sound and to_array(tensor).tolist() == strings
    return is_sound


STRINGS = Target(check_strings, [b"\0", b"\3" + pack_strings([b"a b", b"", b"\0\0\0\0\xff c"])], BINARY)


def _frames_in(pieces):
    """The messages in a form that compares, or None if the link would be closed."""
    reader, messages = FrameReader(), []
    try:
        for piece in map(memoryview, pieces):
            while piece:
                buffer = reader.buffer()
                count = min(len(buffer), len(piece))
                assert count, "an empty buffer would read as the end of the stream"
                buffer[:count], piece = piece[:count], piece[count:]  # noqa: PLW2901
                messages += reader.advance(count)
    except (DecodeError, ConnectionResetError):  # the second is for a loan, which no peer has been asked for
        return None
    return msgpack.encode(messages, enc_hook=lambda array: ("bulk", array.tobytes()))


def check_frames(data):
    messages = _frames_in([data])
    assert _frames_in(cut(data)) == messages
    return messages not in (None, msgpack.encode([]))


def _frames(*frames):
    return b"".join(piece for frame in frames for piece in FrameWriter().encode(frame))


_BULK = Tensor("t", "UINT8", (5,), np.frombuffer(b"a b c", np.uint8))
FRAMES = Target(
    check_frames,
    [
        _frames([Hello(1, "work", "w", 7)], [], [Ownership(1, 2, ["a"], {"m": "a"}), Cancel(1)]),
        _frames([Request([_BULK, Tensor("u", "BOOL", (1,), b"\1")], ["y"], id="\u00e9", parameters={"a": 0.5})]),
        _frames([Execute([Request([_BULK, _BULK], [])]), failed(7, CANCELLED)], [Response(1, [_BULK], final=False)]),
    ],
    [*BINARY, b"\x91", b"\x90", b"\xc0", b"\xdd", b"\xd7\x00", b"\xd4\x00", b"\xd6\xff"],
)

_CREDENTIALS = Credentials(b"0123456789abcdef")
_HANDSHAKE_BYTES = 152


def check_handshake(data):
    """`data` is noise on the line between two peers. With any at all, the side that dialled gets no link."""
    noise = cycle(data[:_HANDSHAKE_BYTES].ljust(_HANDSHAKE_BYTES, b"\0"))
    sides = [handshake.as_dialler(_CREDENTIALS), handshake.as_listener(_CREDENTIALS)]
    inboxes, wanted, linked = [b"", b""], [None, None], []
    with suppress(handshake.HandshakeError):
        for side in (0, 1) * 6:
            if side in linked or len(inboxes[side]) < (size_bytes := wanted[side] or 0):
                continue
            given, inboxes[side] = inboxes[side][:size_bytes], inboxes[side][size_bytes:]
            try:
                sent, wanted[side] = sides[side].send(None if wanted[side] is None else given)
                inboxes[1 - side] += bytes(byte ^ next(noise) for byte in sent)
            except StopIteration:
                linked.append(side)
    assert (0 in linked) == (not any(data[:_HANDSHAKE_BYTES]))
    assert (1 in linked) <= (not any(data[: _HANDSHAKE_BYTES - 32])), "only the last proof is unseen by the listener"
    return len(linked) == 2


HANDSHAKE = Target(check_handshake, [bytes(_HANDSHAKE_BYTES)], BINARY)
