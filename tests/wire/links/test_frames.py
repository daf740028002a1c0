import random
import tracemalloc

import numpy as np
import pytest
from msgspec import DecodeError, msgpack

from trimaran.model.errors import CANCELLED
from trimaran.model.request import Request, Response, failed
from trimaran.model.tensor import BULK_BYTES, Tensor, payload
from trimaran.wire.links.frames import FrameReader, FrameWriter
from trimaran.wire.messages import Cancel, Execute, Executed, Stop

MIB = 1024 * 1024


def tensor(size_bytes):
    return Tensor("t", "UINT8", (size_bytes,), payload(random.Random(size_bytes).randbytes(size_bytes)))


def tiny_bulk(content):
    """A link takes any array for bulk, and a short one makes every way to split a frame cheap to try."""
    return Tensor("t", "UINT8", (len(content),), np.frombuffer(content, np.uint8))


SMALL = [
    [Request([tensor(3)], ["y"], 7, id="\u00e9", parameters={"a": True, "b": -1, "c": 0.5}, sequence_id=2**64 - 1)],
    [],
    [Cancel(7), failed(7, CANCELLED), Stop()],
    [Response(1, [tiny_bulk(b"first"), tensor(2), tiny_bulk(b""), tiny_bulk(b"second")]), Cancel(1)],
    [Response(2, [tiny_bulk(b"third")], final=False)],
    [Response(3, [tiny_bulk(b"")])],
]
LARGE = [
    [Execute([Request([tensor(BULK_BYTES), tensor(BULK_BYTES - 1), tensor(MIB + 1)], [])])],
    [Cancel(1)],
    [Executed([Response(call, [tensor(30_000)]) for call in range(10)], 5)],  # outgrows the first buffer
    [Response(call, [tensor(30_000)]) for call in range(200)] + [Response(0, [tensor(5 * BULK_BYTES)])],
    [Stop()],
]


def encode(*frames):
    writer = FrameWriter()
    return b"".join(piece for frame in frames for piece in writer.encode(frame))


def feed(reader, data, max_bytes=lambda: MIB * 100):
    """As a socket does: no more than the buffer has room for."""
    received, rest = [], memoryview(data)
    while rest:
        buffer = reader.buffer()
        count = min(len(buffer), len(rest), max_bytes())
        assert count, "an empty buffer would read as the end of the stream"
        buffer[:count], rest = rest[:count], rest[count:]
        received += reader.advance(count)
    return received


def plain(messages):
    """Comparable, where arrays are not."""
    return msgpack.encode(messages, enc_hook=lambda array: ("bulk", array.tobytes()))


def flat(frames):
    return [message for frame in frames for message in frame]


@pytest.mark.parametrize("frame", SMALL + LARGE, ids=lambda frame: f"{len(frame)} messages")
def test_whole(frame):
    received = feed(FrameReader(), encode(frame))
    assert list(map(type, received)) == list(map(type, frame))
    assert plain(received) == plain(frame)


def test_byte_by_byte_a_frame_s_messages_come_with_its_last_byte():
    reader = FrameReader()
    for frame in SMALL:
        data = encode(frame)
        assert feed(reader, data[:-1], lambda: 1) == []
        assert plain(feed(reader, data[-1:])) == plain(frame)


def test_trailing_bytes_wait_for_the_rest_of_their_frame():
    data = encode(*SMALL)
    ends = [len(encode(*SMALL[: count + 1])) for count in range(len(SMALL))]
    for split in range(len(data)):
        reader, complete = FrameReader(), sum(end <= split for end in ends)
        assert plain(feed(reader, data[:split])) == plain(flat(SMALL[:complete]))
        assert plain(feed(reader, data[split:])) == plain(flat(SMALL[complete:]))


@pytest.mark.parametrize("seed", range(10))
def test_any_frames_in_any_pieces(seed):
    chance = random.Random(seed)
    frames = chance.choices(SMALL + LARGE, k=12)
    received = feed(FrameReader(), encode(*frames), lambda: int(2 ** chance.uniform(0, 23)))
    assert plain(received) == plain(flat(frames))


def test_a_bulk_payload_is_written_without_a_copy():
    sent = tensor(MIB)
    head, bulk = FrameWriter().encode([Response(1, [sent])])
    assert len(head) < 100
    assert np.shares_memory(bulk, sent.data)


def test_a_bulk_payload_is_read_straight_into_a_writable_array_of_its_own():
    reader, data = FrameReader(), encode([Response(1, [tensor(MIB)])])
    feed(reader, data[:-MIB])
    buffer = reader.buffer()
    (response,) = feed(reader, data[-MIB:])
    array = response.outputs[0].data
    assert np.shares_memory(buffer, array)
    assert array.flags.writeable and array.flags.owndata


def test_the_memory_of_a_huge_frame_is_given_back():
    data = encode([Response(call, [tensor(30_000)]) for call in range(300)])
    tracemalloc.start()
    try:
        reader = FrameReader()
        assert len(feed(reader, data)) == 300
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < MIB


def test_a_failed_write_leaves_nothing_in_the_next_frame():
    writer = FrameWriter()
    with pytest.raises(TypeError, match="cannot travel on a link"):
        writer.encode([Response(1, [tensor(MIB), Tensor("t", "UINT8", (1,), object())])])
    assert b"".join(writer.encode([Stop()])) == encode([Stop()])


def response_with(extension):
    return msgpack.encode([[2, 1, [["t", "UINT8", [1], extension]]]])


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xc1",
        msgpack.encode([[127]]),
        msgpack.encode([[3, "seven"]]),
        msgpack.encode([[12]]) + b"\0",
        response_with(msgpack.Ext(0, b"short")),
        response_with(msgpack.Ext(1, bytes(8))),
        response_with(msgpack.Ext(0, b"\xff" * 8)),
        response_with(msgpack.Ext(0, (2**62).to_bytes(8, "little"))),
    ],
)
def test_a_frame_that_makes_no_sense(body):
    with pytest.raises(DecodeError):
        feed(FrameReader(), len(body).to_bytes(4, "little") + body)
