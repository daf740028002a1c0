"""The generate extension: plain JSON members in, and out again as one answer or as server-sent events."""

from functools import partial
from math import prod
from typing import Any

from msgspec import Raw

from trimaran.gateway.aside import HEAVY_BYTES
from trimaran.gateway.core import Gateway
from trimaran.gateway.http.connection import JSON, HttpConnection
from trimaran.gateway.http.infer import HttpCall, HttpInference
from trimaran.gateway.http.json_codec import encode, encode_elements, pack_elements, read_members
from trimaran.gateway.http.request import HttpRequest
from trimaran.gateway.limits import check_shape
from trimaran.gateway.models import Model
from trimaran.model.errors import Code, Failure, invalid
from trimaran.model.request import Request, Response
from trimaran.model.signature import TensorSpec
from trimaran.model.tensor import Tensor, format_shape

_EVENT_HEADERS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
_EVENT = b"data: %b\n\n"


def generate(
    inference: HttpInference, streamed: bool, connection: HttpConnection, http: HttpRequest, name: str, version: str
) -> None:
    models = inference.gateway.models
    model = models.direct.get((name, version)) or models.steer(name, version, http.headers, 0)
    call = (_EventsCall if streamed else _GenerateCall)(inference.gateway, connection, model)
    read = partial(_read, inference, model, http.body)
    inference.read_and_submit(call, read, http, version, is_heavy=len(http.body) > HEAVY_BYTES)


def _read(inference: HttpInference, model: Model, body: bytes) -> Request:
    """A member that is named after an input is that input, in `parameters` too. Any other is the model's parameter."""
    members = read_members(body, inference.gateway.limits.max_json_depth)
    specs = model.signature.inputs
    request = Request([], [])
    if "id" in members and "id" not in specs:
        request.id = inference.parameters.text("id", members.pop("id"))
    if "parameters" in members and "parameters" not in specs:
        nested = members.pop("parameters")
        if not isinstance(nested, dict):
            raise invalid(f"Expected JSON object for keyword: 'parameters', got {type(nested).__name__}")
        members |= nested
    request.inputs = [_tensor(key, specs[key], members.pop(key)) for key in list(members) if key in specs]
    for key, value in members.items():
        inference.parameters.pass_on(key, value, request)
    for tensor in request.inputs:
        check_shape(inference.gateway.limits, tensor.name, tensor.shape)
    return request


def _tensor(name: str, spec: TensorSpec, value: Any) -> Tensor:
    """The innermost variable dimension takes up the elements that the fixed ones leave."""
    values = value if isinstance(value, list) else [value]
    data, elements = pack_elements(name, spec.datatype, values)
    if elements != len(values):
        raise invalid(
            f"Unable to parse 'data': Shape does not match true shape of 'data' field; give input '{name}' "
            "as a flat list, or use infer, which takes a shape"
        )
    shape = [abs(size) for size in spec.shape]
    if variable := [axis for axis, size in enumerate(spec.shape) if size < 0]:
        shape[variable[-1]] = elements // prod(shape)
    if prod(shape) != elements:
        raise invalid(
            f"The schema can not convert input '{name}' to tensor with proper shape: "
            f"{elements} elements do not fill {format_shape(spec.shape)}"
        )
    return Tensor(name, spec.datatype, tuple(shape), data)


def _encode(envelope: dict[str, Any], response: Response) -> bytes:
    document = envelope | (response.parameters or {})
    for tensor in response.outputs or ():
        elements = encode_elements(tensor)
        document[tensor.name] = Raw(elements[1:-1] if prod(tensor.shape) == 1 else elements)
    return encode(document)


def _refuse(call: HttpCall, failure: Failure, *, streamed: bool) -> None:
    """As in Triton, a model's error is a 400 whatever its code. Overload keeps its 503, so that clients retry."""
    connection = call.connection
    if failure.code == Code.UNAVAILABLE:
        connection.fail(failure)
    elif streamed:
        connection.reply(400, _EVENT_HEADERS, _EVENT % encode({"error": call.gateway.redact(failure.message)}))
    else:
        connection.reply_error(400, failure.message)


class _GenerateCall(HttpCall):
    __slots__ = ("_answer",)

    def __init__(self, gateway: Gateway, connection: HttpConnection, model: Model) -> None:
        super().__init__(gateway, connection, model)
        self._answer = b""

    def respond(self, response: Response) -> None:
        if response.failure:
            self.abandon()
            _refuse(self, response.failure, streamed=False)
            return
        has_outputs = response.outputs is not None
        if has_outputs == bool(self._answer) and (has_outputs or response.final):
            raise invalid("generate expects model to produce exactly 1 response; use generate_stream")
        if has_outputs:
            self._answer = _encode(self._envelope(), response)
        if response.final:
            self.connection.reply(200, JSON, self._answer)
        else:
            self.gateway.scheduler.credit(self.number, response.credit_bytes)


class _EventsCall(HttpCall):
    __slots__ = ("_has_begun", "_owed_bytes")

    def __init__(self, gateway: Gateway, connection: HttpConnection, model: Model) -> None:
        super().__init__(gateway, connection, model)
        self._has_begun = False
        self._owed_bytes = 0

    def respond(self, response: Response) -> None:
        connection = self.connection
        if response.failure and not self._has_begun:
            self.abandon()
            _refuse(self, response.failure, streamed=True)
            return
        if response.failure:
            event = encode({"error": self.gateway.redact(response.failure.message)})
        else:
            event = b"" if response.outputs is None else _encode(self._envelope(), response)
        if not self._has_begun:
            self._has_begun = True
            connection.begin_chunks(_EVENT_HEADERS)
        if event:
            connection.send_chunk(_EVENT % event)
        if response.final:
            connection.send_chunk(b"")
        else:
            self._owed_bytes += response.credit_bytes
            if not connection.is_congested:
                self.drained()

    def drained(self) -> None:
        self.gateway.scheduler.credit(self.number, self._owed_bytes)
        self._owed_bytes = 0
