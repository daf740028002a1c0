"""HTTP: a connection's bytes, the bodies of inference calls, and large JSON."""

import asyncio
import json
import re
from functools import cache
from unittest.mock import patch

from tests.parsers.echo_gateway import forget_layouts, gateway, on_the_loop, settle
from tests.parsers.targets import BINARY, NUMBERS, Target, cut
from trimaran.gateway.connections import ClientConnections
from trimaran.gateway.http import json_codec, large_json
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.router import HttpRouter
from trimaran.gateway.ports import ROUTE_TABLES

_JSON_WORDS = [
    *NUMBERS,
    *b'true null [] {} [[1]] [1,[2]] "" "\\ud800" "\\u0000" "%b" "\xff" "\\\\" \\ , : [ ] { }'.split(),
]
_FRESH = re.compile(rb'cmpl-\w+|"created":\d+')  # in each of OpenAI's answers


class _Socket(asyncio.Transport):
    def __init__(self):
        self.written, self._is_closed, self._protocol = b"", False, None

    def set_protocol(self, protocol):
        self._protocol = protocol

    def receive(self, data):
        while data and isinstance(self._protocol, asyncio.BufferedProtocol):
            buffer = self._protocol.get_buffer(-1)
            count = min(len(buffer), len(data))
            assert count, "an empty buffer would read as the end of the stream"
            buffer[:count], data = data[:count], data[count:]
            self._protocol.buffer_updated(count)
        if data:
            self._protocol.data_received(data)

    def write(self, data):
        self.written += bytes(data)

    def close(self):
        self._is_closed = True

    def is_closing(self):
        return self._is_closed

    def is_reading(self):
        return True

    def can_write_eof(self):
        return False

    def pause_reading(self):
        pass

    resume_reading = pause_reading


def _connect(router):
    connection = HttpConnection(gateway(), ClientConnections(gateway().limits, None), router, "127.0.0.1", False)
    connection.connection_made(socket := _Socket())
    socket.set_protocol(connection)
    return connection, socket


class _Recorder:
    """A router that answers at once."""

    def __init__(self):
        self.requests = []

    def handle(self, connection, request):
        assert not gateway().receive_limit.held_bytes, "other gateways would count the body after its answer"
        body = bytes(request.shared_body or request.body)
        self.requests.append(
            (request.method, request.target, request.headers, body, request.keep_alive, request.has_chunks)
        )
        connection.reply(200)

    def check_head(self, *_):
        pass

    count_refusal = check_head

    def error_body(self, _request, status, _message):
        assert status < 500
        return b""


def requests_in(pieces):
    connection, socket = _connect(recorder := _Recorder())
    for piece in pieces:
        socket.receive(piece)
    connection.connection_lost(None)
    assert gateway().receive_limit.held_bytes == 0
    return recorder.requests


_POST = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: a\r\n"
_STREAMS = [
    _POST + b"Content-Length: 5\r\n\r\nhello",
    _POST
    + b"Content-Length: 50\r\nInference-Header-Content-Length: 0\r\n\r\n"
    + b"ab" * 25
    + b"GET / HTTP/1.1\r\n\r\n",
    _POST + b"Content-Length: 12\r\nExpect: 100-continue\r\n\r\nab\r\n\r\nGET / ",
    _POST + b"Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n1;x=y\r\nd\r\n0\r\nTrailer: t\r\n\r\n",
    _POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhiGET / HTTP/1.1\r\n\r\n",
    b"GET /a?b HTTP/1.0\r\nConnection: keep-alive\r\n\r\nHEAD / HTTP/1.1\r\nConnection: close\r\n\r\n",
]


@on_the_loop
async def check_connection(data):
    """The same requests come out however the bytes are cut."""
    expected = requests_in(cut(data))
    assert requests_in([data]) == expected
    await asyncio.sleep(0)
    return bool(expected)


CONNECTION = Target(
    check_connection,
    _STREAMS,
    [*NUMBERS, *BINARY, b"\r\n", b"\r\n\r\n", b"\n", b" ", b"\t", b"CONNECT", b"Upgrade: a\r\n", *_STREAMS],
)


@cache
def _router():
    routes = {route.pattern: route for table in ROUTE_TABLES.values() for route in table(gateway())}
    return HttpRouter(gateway(), [route for route in routes.values() if route.category == "inference"])


async def _outcome(router, data):
    """`data` is a path, perhaps a content type, and after a newline the body. A ~ parts JSON from binary tensors."""
    line, _, body = data.partition(b"\n")
    path, _, content_type = line.partition(b" ")
    text, has_tensors, tensors = body.partition(b"~")
    fields = b"Content-Type: %b\r\n" % content_type
    fields += b"Inference-Header-Content-Length: %d\r\n" % len(text) if has_tensors else b""
    connection, socket = _connect(router)
    head = b"POST %b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n" % (path, fields, len(text + tensors))
    socket.receive(head + text + tensors)
    requests = await settle()
    connection.connection_lost(None)
    return _FRESH.sub(b"", socket.written), _FRESH.sub(b"", repr(requests).encode())


def _infer(*inputs, tensors=b"", **members):
    entries = [{"name": datatype, "datatype": datatype, "shape": shape, **rest} for datatype, shape, rest in inputs]
    return b"/v2/models/m/infer\n" + json.dumps({"inputs": entries, **members}).encode() + tensors


_BODIES = [
    _infer(("INT32", [2], {"data": [1, -2]}), ("FP32", [1, 2], {"data": [[0.5, 3]]}), id="a"),
    _infer(("INT32", [1], {"data": [10]}), ("FP32", [1, 2], {"data": [0.5, 10]}), id="a", outputs=[{"name": "FP32"}]),
    _infer(("UINT64", [2], {"data": [10, 10]})),
    _infer(("BYTES", [2], {"data": ["x", "\u00e9"]}), ("BOOL", [1], {"data": [True]}), outputs=[{"name": "BYTES"}]),
    _infer(("UINT64", [1], {"data": [10]}), parameters={"sequence_id": 10, "priority": 1, "timeout": 10, "own": 0.5}),
    _infer(("INT32", [2], {"data": [10, 20]}), outputs=[{"name": "INT32", "parameters": {"classification": 10}}]),
    _infer(
        ("FP16", [2], {"parameters": {"binary_data_size": 4}}),
        ("BYTES", [1], {"parameters": {"binary_data_size": 6}}),
        tensors=b"~abcd\x02\0\0\0hi",
        parameters={"binary_data_output": True},
    ),
    _infer(("INT32", [1], {"parameters": {"binary_data_size": 4}}), tensors=b"~abcd"),
    b'/v2/models/m/infer\n{"id": "ab", "inputs": [{"name": "BOOL", "datatype": "BOOL", "shape": [1], '
    b'"parameters": {"binary_data_size": 1}}]}~\1',
    b'/v2/models/m/generate\n{"BYTES": "hi", "FP32": [10, 0.5], "id": "a", "parameters": {"own": 10}}',
    b'/v2/models/m/versions/1/generate_stream\n{"INT32": [10], "BOOL": false, "own": "a"}',
    b'/v1/models/m:predict\n{"instances": [{"INT32": 10, "BYTES": {"b64": "aGk="}, "FP32": [1, 0.5]}]}',
    b'/v1/models/m:predict\n{"inputs": {"UINT64": [10], "FP16": [0.5], "BOOL": [true]}, "signature_name": ""}',
    b'/predictions/m application/json\n{"FP32": [[10, 0.5]], "BYTES": ["a"]}',
    b"/predictions/m/1.0 application/x-www-form-urlencoded\nINT32=%5B10%5D&BYTES=a+b",
    b'/predictions/m multipart/form-data; boundary=b\n--b\r\nContent-Disposition: a; name="BYTES"\r\n\r\nhi\r\n--b--',
    b'/v1/completions\n{"model": "lm", "prompt": ["a"], "max_tokens": 10, "stream": true, "stop": ["b"]}',
    b'/v1/chat/completions\n{"model":"lm","messages":[{"role":"user","content":[{"type":"text","text":"a"}]}],"n":1}',
]


@on_the_loop
async def check_body(data):
    """No body makes the server fail, or reaches a model unchecked. Earlier requests change no answer."""
    forget_layouts()
    answer, requests = await _outcome(_router(), data)
    assert answer.startswith(b"HTTP/1.1 ") and not answer.startswith(b"HTTP/1.1 500"), answer
    assert b"the server failed" not in answer, answer
    for seed in _BODIES:
        if b"~" in seed:
            await _outcome(_router(), seed)
    assert await _outcome(_router(), data) == (answer, requests)
    return answer.startswith(b"HTTP/1.1 200")


BODY = Target(check_body, _BODIES, [*_JSON_WORDS, *BINARY, b'"shared_memory_region"', b'"binary_data"', b'"BF16"'])


def _read(parse, text):
    try:
        return repr(parse(text))
    except ValueError:
        return None


def _depth(value):
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def check_json(data):
    """In slices it is read as the library reads it whole, and its depth is measured exactly."""
    text = data.decode(errors="surrogateescape")
    if data.count(b"[") + data.count(b"{") > 100:
        return False  # the limit on depth comes first
    expected = _read(json.JSONDecoder(strict=False).decode, text)
    with patch.object(large_json, "_SLICE_CHARACTERS", 1 + len(data) % 16):
        assert _read(large_json.parse_in_slices, text) == expected
    if expected is None:
        return False
    depth = _depth(json.loads(text, strict=False, object_pairs_hook=lambda pairs: [value for _, value in pairs]))
    with patch.object(json_codec, "_SLICE_BYTES", 1 + len(data) % 16):
        assert not json_codec._is_deeper(data, depth)
        assert depth == 0 or json_codec._is_deeper(data, depth - 1)
    return True


JSON = Target(
    check_json,
    [
        b'{"a": [1, -2.5e3 ,NaN,[], [[true,null],"x,]\\"", {"b\\\\": {}}], 12345678901234567890123, 1e999], "": 0} ',
        b"[1,2]",
    ],
    _JSON_WORDS,
)
