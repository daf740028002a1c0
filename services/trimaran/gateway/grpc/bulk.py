"""Parses a ModelInferRequest without copying its large tensors, which protobuf would do twice."""

from trimaran.gateway.grpc.rpc import parse
from trimaran.model.tensor import BULK_BYTES, Payload, payload, payload_slice
from trimaran.wire.proto.inference_pb2 import ModelInferRequest

_LENGTH_DELIMITED = 2
_RAW_CONTENTS_TAG = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_MOST_FIELDS = 256  # beyond this, walking them here is slower than copying


def parse_request(message: bytes) -> tuple[ModelInferRequest, list[Payload]]:
    """The request and, to be used in place of that field, its raw input contents. Raises ServingError."""
    if len(message) < BULK_BYTES:
        request = parse(ModelInferRequest, message)
        return request, request.raw_input_contents[:]
    if parts := split(message):
        others, spans = parts
        return parse(ModelInferRequest, others), [payload_slice(message, start, end - start) for start, end in spans]
    request = parse(ModelInferRequest, message)
    return request, list(map(payload, request.raw_input_contents))


def split(message: bytes) -> tuple[bytes, list[tuple[int, int]]] | None:
    """The other fields, and where raw contents start and end. None for anything unusual, which protobuf then judges."""
    others, raw = [], []
    start = 0
    for _ in range(_MOST_FIELDS):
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
