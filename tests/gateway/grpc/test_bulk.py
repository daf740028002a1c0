"""Our walk over a large request must agree with protobuf on every input."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from trimaran.gateway.grpc.bulk import parse_request
from trimaran.model.errors import ServingError
from trimaran.model.options import LimitOptions
from trimaran.model.tensor import BULK_BYTES
from trimaran.wire.proto.inference_pb2 import ModelInferRequest

LARGE = random.Random(0).randbytes(BULK_BYTES)
SOUND = ModelInferRequest(
    model_name="m", inputs=[{"name": "A"}, {"name": "B"}, {"name": "C"}], raw_input_contents=[b"small", LARGE, b""]
).SerializeToString()


def assert_agrees(message):
    try:
        expected = ModelInferRequest.FromString(message)
    except DecodeError:
        with pytest.raises(ServingError, match="not a valid"):
            parse_request(message, LimitOptions())
        return
    request, raw = parse_request(message, LimitOptions())
    request.raw_input_contents[:] = map(bytes, raw)
    assert request == expected
    assert [type(data) is bytes for data in raw] == [len(data) < BULK_BYTES for data in raw]


def test_a_large_tensor_is_not_copied():
    assert np.shares_memory(parse_request(SOUND, LimitOptions())[1][1], np.frombuffer(SOUND, np.uint8))


@pytest.mark.parametrize(
    "tail",
    [b"", b"\x1a\x01a", b"\x78\x05", b"\xa2\x06\x01a", b"\x3a\x00" * 300, b"\x3a", b"\x3a\x80", b"\x3a\x05ab"],
    ids=["none", "an id", "a new number", "a new field", "many fields", "no size", "a cut size", "cut data"],
)
def test_whatever_follows_the_tensors(tail):
    assert_agrees(SOUND + tail)


def test_damaged_requests():
    rng = random.Random(0)
    for _ in range(2000):
        damaged = bytearray(SOUND)
        damaged[rng.randrange(-3, 35)] = rng.randrange(256)
        assert_agrees(bytes(damaged))
