"""gRPC: the framing of a stream, and inference messages."""

from functools import cache
from unittest.mock import patch

from google.protobuf.message import DecodeError

from tests.parsers.echo_gateway import forget_layouts, gateway, on_the_loop, settle
from tests.parsers.targets import BINARY, Target, cut
from trimaran.gateway.grpc import bulk
from trimaran.gateway.grpc.methods import INFERENCE
from trimaran.gateway.grpc.servicer import Servicer
from trimaran.model.errors import Code, ServingError
from trimaran.model.options import LimitOptions
from trimaran.wire.grpc_framing import PREFIX, MessageReader
from trimaran.wire.proto.inference_pb2 import ModelInferRequest, ModelInferResponse

_LARGEST_MESSAGE_BYTES = 300


def _messages_in(data):
    """The plain way. Also how the stream ends."""
    messages = []
    while len(data) >= 5:
        size_bytes = int.from_bytes(data[1:5])
        if size_bytes > _LARGEST_MESSAGE_BYTES:
            return messages, "refused"
        if len(data) < 5 + size_bytes:
            break
        messages.append((data[0], data[5 : 5 + size_bytes]))
        data = data[5 + size_bytes :]
    return messages, "midway" if data else "whole"


@on_the_loop
async def check_framing(data):
    expected = _messages_in(data)
    for pieces, arena in (([data], None), (cut(data), None), (cut(data), gateway().arena)):
        reader, messages = MessageReader(_LARGEST_MESSAGE_BYTES, arena), []
        try:
            for piece in pieces:
                if reader.feed(piece):
                    for flag, message in iter(reader.next_message, None):
                        messages.append((flag, bytes(message)))
            end = "midway" if reader.is_midway else "whole"
        except ServingError:
            end = "refused"
        assert (messages, end) == expected
    return expected[1] == "whole"


FRAMING = Target(
    check_framing,
    [
        b"".join(PREFIX.pack(len(each) % 2, len(each)) + each for each in (b"a b c", b"", b"d " * size))
        for size in (1, 40)
    ],
    BINARY,
)


class _Stream:
    protocol, peer, log_entry, is_congested = "GRPC", "127.0.0.1", None, False

    def __init__(self):
        self.headers, self.sent, self.ends = {}, [], []

    def send(self, pieces):
        self.sent.append(b"".join(pieces))

    def reply(self, pieces, size_bytes):
        assert sum(map(len, pieces)) == size_bytes
        self.send(pieces)
        self.finish()

    def finish(self, failure=None):
        self.ends.append(failure)


@cache
def _servicer():
    return Servicer(gateway())


async def _outcome(method, message):
    stream = _Stream()
    rpc = _servicer().open(f"/{INFERENCE}/{method}".encode(), stream)
    try:
        rpc.receive(message)
        rpc.half_closed()
    except ServingError as error:
        stream.finish(error.failure)
    requests = await settle()
    [failure] = set(stream.ends)
    assert failure is None or failure.code != Code.INTERNAL, failure
    return stream.sent, failure, repr(requests)


def _check_bulk(message):
    """A large message is taken apart by hand."""
    try:
        expected = ModelInferRequest.FromString(message)
    except DecodeError:
        expected = None
    try:
        with patch.object(bulk, "BULK_BYTES", 1):
            parsed, raw = bulk.parse_request(message, LimitOptions())
    except ServingError:
        assert expected is None
    else:
        parsed.raw_input_contents[:] = list(map(bytes, raw))
        assert parsed.SerializeToString(deterministic=True) == expected.SerializeToString(deterministic=True)


def _message(*inputs, **fields):
    entries = [{"name": name, "datatype": name, "shape": shape, "contents": values} for name, shape, values in inputs]
    return ModelInferRequest(model_name="m", inputs=entries, **fields).SerializeToString(deterministic=True)


_MESSAGES = [
    _message(("INT32", [1], None), ("FP32", [1, 2], None), raw_input_contents=[b"a b ", b"c d e f "]),
    _message(("INT32", [2], None), raw_input_contents=[b"a b c d "], outputs=[{"name": "INT32"}], model_version="1"),
    _message(("BOOL", [1], None), raw_input_contents=[b"\1"], id="a b"),
    _message(("BYTES", [2], None), raw_input_contents=[b"\1\0\0\0a\0\0\0\0"], id="a"),
    _message(("INT32", [2], {"int_contents": [1, -2]}), ("BYTES", [1], {"bytes_contents": [b"a"]})),
    _message(("BOOL", [1], {"bool_contents": [True]}), parameters={"sequence_id": {"int64_param": 7}}),
    _message(("UINT64", [1], {"uint64_contents": [9]}), parameters={"own": {"double_param": 0.5}}),
    _message(
        ("FP16", [2], None),
        raw_input_contents=[b"a b "],
        outputs=[{"name": "FP16", "parameters": {"classification": {"int64_param": 2}}}],
    ),
]


@on_the_loop
async def check_message(data):
    """No message makes the server fail, and earlier ones change no answer."""
    _check_bulk(data)
    forget_layouts()
    sent, failure, requests = expected = await _outcome("ModelInfer", data)
    for message in _MESSAGES[:3]:
        await _outcome("ModelInfer", message)
    for _ in range(2):
        assert await _outcome("ModelInfer", data) == expected
    assert (await _outcome("ModelStreamInfer", data))[2] == requests
    assert [ModelInferResponse.FromString(each).model_name for each in sent] == ([] if failure else ["m"])
    return failure is None


MESSAGE = Target(
    check_message, _MESSAGES, [*BINARY, b"\x3a\x00", b"\x1a\x01a", b"\x0a\x01m", b"\x2a\x00", b"\x7b", b"\x7c"]
)
