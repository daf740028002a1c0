"""Parses a ModelInferRequest without copying its large tensors, which protobuf would do twice."""

from trimaran.gateway.grpc.rpc import parse
from trimaran.gateway.limits import too_many_tensors
from trimaran.model.options import LimitOptions
from trimaran.model.tensor import BULK_BYTES, Payload, payload, payload_slice
from trimaran.wire.proto.inference_pb2 import ModelInferRequest

_LENGTH_DELIMITED = 2
_RAW_CONTENTS_TAG = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_MAX_FIELDS = 256  # beyond this, walking them here is slower than copying
_MAX_OTHER_FIELDS = 4096  # beside inputs, their contents and outputs
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def parse_request(message: bytes | memoryview, limits: LimitOptions) -> tuple[ModelInferRequest, list[Payload]]:
    """The request and, to be used in place of that field, its raw input contents. Raises ServingError."""
    if len(message) < BULK_BYTES:
        request = parse(ModelInferRequest, message if type(message) is bytes else bytes(message))
        return request, request.raw_input_contents[:]
    if parts := _split(message):
        others, spans = parts
        return parse(ModelInferRequest, others), [payload_slice(message, start, end - start) for start, end in spans]
    # Each field costs protobuf far more than its size.
    if _has_more_fields(message, 3 * limits.max_tensors + _MAX_OTHER_FIELDS):
        raise too_many_tensors(limits)
    request = parse(ModelInferRequest, bytes(message))
    return request, list(map(payload, request.raw_input_contents))


def _has_more_fields(message: bytes | memoryview, limit: int) -> bool:
    position = 0
    for _ in range(limit):
        tag, position = _varint(message, position)
        if tag & 7 in (0, _LENGTH_DELIMITED):
            number, position = _varint(message, position)
            position += number if tag & 7 else 0
        else:
            position += _FIXED_SIZES.get(tag & 7, 0)
        if position >= len(message):
            return False
    return True


def _varint(message: bytes | memoryview, position: int) -> tuple[int, int]:
    """Its value, and where it ends. A broken one ends with the message, which protobuf then refuses."""
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return 0, len(message)


def _split(message: bytes | memoryview) -> tuple[bytes, list[tuple[int, int]]] | None:
    """The other fields, and where raw contents start and end. None for anything unusual, which protobuf then judges."""
    others, raw = [], []
    start = 0
    for _ in range(_MAX_FIELDS):
        tag = message[start]
        if tag & 0x87 != _LENGTH_DELIMITED:  # every field that is known has a one-byte tag of this kind
            return None
        size_bytes, position = 0, start + 1
        for index, byte in enumerate(message[position : position + 5]):
            size_bytes |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                position += index + 1
                break
        else:
            return None
        end = position + size_bytes
        if end > len(message):
            return None
        if tag == _RAW_CONTENTS_TAG:
            raw.append((position, end))
        else:
            others.append(message[start:end])
        if end == len(message):
            return b"".join(others), raw
        start = end
    return None
