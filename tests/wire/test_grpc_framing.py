import pytest
from tritonclient.grpc import service_pb2

from trimaran.gateway.grpc.codec import field_prefix
from trimaran.model.errors import Code, ServingError
from trimaran.wire.grpc_framing import PREFIX, MessageReader, parse_timeout_s

MESSAGES = [(0, b"first"), (0, b""), (1, bytes(range(256)))]
WIRE = b"".join(PREFIX.pack(flag, len(message)) + message for flag, message in MESSAGES)


@pytest.mark.parametrize("piece_bytes", [1, 2, 7, len(WIRE)])
def test_messages_come_out_whole_however_they_are_cut(piece_bytes):
    reader, found = MessageReader(256), []
    for start in range(0, len(WIRE), piece_bytes):
        reader.feed(WIRE[start : start + piece_bytes])
        found += iter(reader.next_message, None)
    assert (found, reader.is_midway) == (MESSAGES, False)


@pytest.mark.parametrize("kept_bytes", [1, PREFIX.size, PREFIX.size + 1])
def test_a_cut_message_is_noticed(kept_bytes):
    reader = MessageReader(256)
    reader.feed(WIRE[:kept_bytes])
    assert (reader.next_message(), reader.is_midway) == (None, True)


def test_a_large_message_is_refused_from_its_prefix_alone():
    reader = MessageReader(256)
    reader.feed(PREFIX.pack(0, 257))
    with pytest.raises(ServingError, match="--grpc-max-message-size") as caught:
        reader.next_message()
    assert caught.value.code == Code.RESOURCE_EXHAUSTED


def test_timeouts():
    headers = [b"2H", b"2M", b"2S", b"2m", b"2u", b"99999999n"]
    assert list(map(parse_timeout_s, headers)) == pytest.approx([7200, 120, 2, 2e-3, 2e-6, 0.099999999])


@pytest.mark.parametrize("header", [b"S", b"12", b"-1S", b"1.5S", b"123456789S"])
def test_malformed_timeouts(header):
    with pytest.raises(ServingError, match="grpc-timeout"):
        parse_timeout_s(header)


@pytest.mark.parametrize("size_bytes", [1, 127, 128, 16_383, 16_384, 2**21])
def test_a_field_prefix_is_protobufs_own(size_bytes):
    message = service_pb2.ModelInferResponse(raw_output_contents=[bytes(size_bytes)])
    assert field_prefix(6, size_bytes) + bytes(size_bytes) == message.SerializeToString()
