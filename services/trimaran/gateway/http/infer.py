"""POST /v2/models/NAME/infer: JSON, with or without binary tensors after it."""

from itertools import accumulate
from math import prod
from typing import Annotated, Any

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from trimaran.gateway.compression import WINDOW_BITS, compress
from trimaran.gateway.core import Gateway, HeaderRules
from trimaran.gateway.http.connection import JSON, HttpConnection, HttpRequest
from trimaran.gateway.http.json_codec import JsonReader, encode, encode_elements, pack_elements
from trimaran.gateway.models import ANY_VERSION, Model
from trimaran.gateway.outputs import Treatments, treat
from trimaran.gateway.parameters import REGION, ParameterReader
from trimaran.gateway.shared_memory import Place
from trimaran.model.datatypes import ELEMENT_BYTES
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Payload, Shape, Tensor, format_shape, pack_strings, payload, payload_slice

_JSON_LENGTH = b"inference-header-content-length"
_BINARY_HEADERS = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_BINARY_SIZE = "binary_data_size"
_KEPT_PLANS = 1024
_LARGEST_PLANNED_BYTES = 2048


class _Input(Struct, gc=False):
    name: str
    datatype: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**63 - 1)], ...], Meta(max_length=64)]
    parameters: dict[str, Any] | None = None
    data: list[Any] | UnsetType = UNSET


class _Output(Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _Document(Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class _Plan(Struct, gc=False):
    """All that a JSON header says, when it only describes binary tensors. Clients send the same one time after time."""

    inputs: list[tuple[str, str, Shape, int, int]]  # each with its start and its size
    outputs: list[str]
    is_binary: bool
    is_binary_by_name: dict[str, bool]


_read_document = JsonReader(_Document, "inputs").read


class HttpInference:
    """Turns HTTP requests into internal ones."""

    def __init__(self, gateway: Gateway, rules: HeaderRules) -> None:
        self.gateway = gateway
        self.parameters = ParameterReader(
            gateway,
            wrong_type="Unable to parse '{}'",
            wrong_value="Unable to parse '{}'",
            no_scalar="parameter '{}' has invalid type",
        )
        self._rules = rules
        self._plans: dict[tuple[bytes, int], _Plan] = {}  # by the JSON and the size of the whole body

    def infer(self, connection: HttpConnection, http: HttpRequest, name: str, version: str) -> None:
        models, json_bytes = self.gateway.models, _json_length(http)
        model = models.direct.get((name, version)) or models.steer(
            name, version, http.headers, _sequence_id(http.body[:json_bytes]) if name in models.steerings else 0
        )
        if model.signature.decoupled:
            raise ServingError(
                Code.UNIMPLEMENTED,
                "HTTP end point doesn't support models with decoupled transaction policy; "
                "use generate_stream, or a gRPC stream",
            )
        call = _InferCall(self.gateway, connection, model)
        if json_bytes == 0 and _JSON_LENGTH in http.headers:
            request, call.is_binary = Request([_raw_input(model, http.body)], []), True
        else:
            request = self._read(http.body, json_bytes, call)
        if accepted := http.headers.get(b"accept-encoding"):
            call.encoding = _choose_encoding(accepted)
        self.submit(call, request, http, version)

    def submit(self, call: "HttpCall", request: Request, http: HttpRequest, version: str) -> None:
        request.any_version = version in ANY_VERSION
        if self._rules.forwarded:
            request.parameters = (request.parameters or {}) | self._rules.forward(dict(http.fields))
        call.id = request.id
        call.number = self.gateway.submit(call.model, request, call)
        call.connection.exchange = call

    def _read(self, body: bytes, json_bytes: int, call: "_InferCall") -> Request:
        text = body[:json_bytes]
        may_have_plan = json_bytes < len(body) and json_bytes <= _LARGEST_PLANNED_BYTES
        if may_have_plan and (plan := self._plans.get((text, len(body)))):
            call.is_binary, call.is_binary_by_name = plan.is_binary, plan.is_binary_by_name
            inputs = [
                Tensor(name, datatype, shape, payload_slice(body, start, size_bytes))
                for name, datatype, shape, start, size_bytes in plan.inputs
            ]
            return Request(inputs, plan.outputs)

        document = _read_document(text)
        request = self._read_request(document, body, json_bytes, call)
        # What is left of the parameters is for the scheduler or the model.
        is_plain = may_have_plan and not (document.id or document.parameters or call.treatments)
        if is_plain and all(_BINARY_SIZE in (entry.parameters or ()) for entry in document.inputs):
            self._remember_plan(text, len(body), request, call)
        return request

    def _remember_plan(self, text: bytes, body_bytes: int, request: Request, call: "_InferCall") -> None:
        starts = accumulate((len(tensor.data) for tensor in request.inputs), initial=len(text))
        inputs = [
            (tensor.name, tensor.datatype, tensor.shape, start, len(tensor.data))
            for tensor, start in zip(request.inputs, starts, strict=False)
        ]
        if len(self._plans) >= _KEPT_PLANS:
            self._plans.clear()
        self._plans[text, body_bytes] = _Plan(inputs, request.outputs, call.is_binary, call.is_binary_by_name)

    def _read_request(self, document: _Document, body: bytes, json_bytes: int, call: "_InferCall") -> Request:
        request = Request(self._read_inputs(document.inputs, body, json_bytes, call.model), [])
        if document.id:
            request.id = self.parameters.text("id", document.id)
        if parameters := document.parameters:
            call.is_binary = self.parameters.flag("binary_data_output", parameters.pop("binary_data_output", False))
            if parameters:
                self.parameters.apply(parameters, request)
        for output in document.outputs or ():
            request.outputs.append(output.name)
            if output.parameters:
                self._read_output_options(self.parameters.text("name", output.name), output.parameters, call)
        return request

    def _read_inputs(self, inputs: list[_Input], body: bytes, position: int, model: Model) -> list[Tensor]:
        tensors = []
        for entry in inputs:
            name, options = entry.name, entry.parameters or {}
            if entry.datatype not in ELEMENT_BYTES:
                raise invalid(f"invalid datatype for input {name}: '{entry.datatype}'; use {', '.join(ELEMENT_BYTES)}")
            if (entry.data is not UNSET) + (_BINARY_SIZE in options) + (REGION in options) != 1:
                raise invalid(
                    "Input must set only one of the following fields: 'data', 'binary_data_size' in 'parameters', "
                    f"'shared_memory_region' in 'parameters'; input '{name}' does not"
                )
            if _BINARY_SIZE in options:
                size_bytes = self.parameters.count(_BINARY_SIZE, options[_BINARY_SIZE])
                if position + size_bytes > len(body):
                    raise invalid(
                        f"unexpected size for input '{name}', expecting {position + size_bytes - len(body)} "
                        f"additional bytes for model '{model.name}'"
                    )
                data = payload_slice(body, position, size_bytes)
                position += size_bytes
            elif entry.data is not UNSET:
                data, found = pack_elements(name, entry.datatype, entry.data)
                if found != prod(entry.shape) and entry.datatype != "BYTES":  # the signature counts strings
                    raise invalid(
                        f"Unable to parse 'data': Shape does not match true shape of 'data' field; input '{name}' "
                        f"has the shape {format_shape(entry.shape)} and {found} elements"
                    )
            elif place := self.parameters.place(options):
                data = place.read()
            tensors.append(Tensor(name, entry.datatype, entry.shape, data))
        if position != len(body):
            raise invalid(
                f"unexpected additional input data for model '{model.name}': {len(body) - position} bytes follow "
                "those that binary_data_size accounts for"
            )
        return tensors

    def _read_output_options(self, name: str, options: dict[str, Any], call: "_InferCall") -> None:
        if "binary_data" in options:
            call.is_binary_by_name[name] = self.parameters.flag("binary_data", options.pop("binary_data"))
            if call.is_binary_by_name[name] and REGION in options:
                raise invalid(f"Output can't set both '{REGION}' and 'binary_data'; remove one from '{name}'")
        if options and (treatment := self.parameters.treatment(call.model, name, options)):
            call.treatments[name] = treatment


class HttpCall:
    """A request that came over HTTP, while the scheduler has it."""

    __slots__ = ("connection", "gateway", "id", "model", "number")

    def __init__(self, gateway: Gateway, connection: HttpConnection, model: Model) -> None:
        self.gateway = gateway
        self.connection = connection
        self.model = model
        self.id = ""
        self.number = 0

    def respond(self, response: Response) -> None:
        raise NotImplementedError

    def abandon(self) -> None:
        self.gateway.scheduler.cancel(self.number)

    def drained(self) -> None:
        pass

    def _envelope(self) -> dict[str, Any]:
        envelope = {"model_name": self.model.name, "model_version": self.model.version}
        return {"id": self.id, **envelope} if self.id else envelope


class _InferCall(HttpCall):
    __slots__ = ("encoding", "is_binary", "is_binary_by_name", "treatments")

    def __init__(self, gateway: Gateway, connection: HttpConnection, model: Model) -> None:
        super().__init__(gateway, connection, model)
        self.encoding = b""
        self.is_binary = False
        self.is_binary_by_name: dict[str, bool] = {}
        self.treatments: Treatments = {}

    def respond(self, response: Response) -> None:
        if response.failure:
            self.connection.fail(response.failure)
            return
        outputs = response.outputs or []
        if self.treatments:
            treat(outputs, self.treatments)
        document = self._envelope()
        if response.parameters:
            document["parameters"] = response.parameters
        document["outputs"] = entries = []
        tail: list[Payload] = []
        size_bytes = 0
        for tensor in outputs:
            entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            entries.append(entry)
            if type(self.treatments.get(tensor.name)) is Place:
                continue
            if self.is_binary_by_name.get(tensor.name, self.is_binary):
                entry["parameters"] = {_BINARY_SIZE: len(tensor.data)}
                tail.append(tensor.data if type(tensor.data) is bytes else tensor.data.data)
                size_bytes += len(tensor.data)
            else:
                entry["data"] = Raw(encode_elements(tensor))

        head = encode(document)
        headers = _BINARY_HEADERS % len(head) if size_bytes else JSON
        if self.encoding:
            body = compress(b"".join([head, *tail]), self.encoding)
            self.connection.reply(200, b"%bContent-Encoding: %b\r\n" % (headers, self.encoding), body)
        else:
            self.connection.reply_in_pieces(headers, [head, *tail], len(head) + size_bytes)


def _json_length(http: HttpRequest) -> int:
    stated = http.headers.get(_JSON_LENGTH)
    if stated is None:
        return len(http.body)
    if stated.isdigit() and len(stated) < 20 and int(stated) <= len(http.body):
        return int(stated)
    raise invalid(
        f"inference header size should be in range (0, {len(http.body)}), got: {stated.decode('latin-1')}; "
        "Inference-Header-Content-Length is the size of the JSON at the start of the body"
    )


def _sequence_id(text: bytes) -> int | str:
    """Read ahead of the rest, since it decides which version reads the rest."""
    found = (_read_document(text).parameters or {}).get("sequence_id") if b'"sequence_id"' in text else 0
    return found if isinstance(found, int | str) else 0


def _raw_input(model: Model, body: bytes) -> Tensor:
    """A body with no JSON at all is the model's one input, as a batch of one."""
    if len(model.signature.inputs) != 1:
        raise invalid(f"Raw request must only have 1 input, but model '{model.name}' has {len(model.signature.inputs)}")
    [(name, spec)] = model.signature.inputs.items()
    batch = (1,) if spec.is_batched else ()
    dims = spec.shape[len(batch) :]
    if spec.datatype == "BYTES":
        return Tensor(name, "BYTES", (*batch, *(abs(size) for size in dims)), payload(pack_strings([body])))
    if dims.count(-1) > 1:
        raise invalid(f"The shape of the raw input '{name}' can not be deduced: it has several variable dimensions")
    variable_size = len(body) // (abs(prod(dims)) * ELEMENT_BYTES[spec.datatype])
    return Tensor(name, spec.datatype, (*batch, *(variable_size if size < 0 else size for size in dims)), payload(body))


def _choose_encoding(accepted: bytes) -> bytes:
    """The first of those with the highest weight."""
    chosen, best = b"", 0.0
    for offer in accepted.lower().replace(b" ", b"").split(b","):
        encoding, _, weight_text = offer.partition(b";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best and (encoding in WINDOW_BITS or encoding == b"identity"):
            chosen, best = encoding, weight
    return chosen if chosen in WINDOW_BITS else b""
