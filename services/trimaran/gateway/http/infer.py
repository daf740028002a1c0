"""POST /v2/models/NAME/infer: JSON, with or without binary tensors after it."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from time import monotonic_ns
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from trimaran.gateway.access.callers import Caller
from trimaran.gateway.access.headers import HeaderRules
from trimaran.gateway.aside import HEAVY_BYTES
from trimaran.gateway.compression import WINDOW_BITS, compress
from trimaran.gateway.core import Gateway, check
from trimaran.gateway.http.connection import JSON, HttpConnection
from trimaran.gateway.http.json_codec import JsonReader, encode, encode_elements, pack_elements
from trimaran.gateway.http.plain_json import LARGEST_PLAIN_BYTES, read_plain
from trimaran.gateway.http.request import JSON_LENGTH, HttpRequest
from trimaran.gateway.limits import check_shape, check_tensor_count
from trimaran.gateway.models import ANY_VERSION, Model
from trimaran.gateway.outputs import Treatments, treat
from trimaran.gateway.parameters import REGION, ParameterReader
from trimaran.gateway.plans import LARGEST_KEPT_HEAD_BYTES, Memo, Plan
from trimaran.gateway.shared_memory import Place
from trimaran.model.datatypes import ELEMENT_BYTES
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Payload, Tensor, format_shape, pack_strings, payload, payload_slice

_BINARY_SIZE = "binary_data_size"
_LEADING_ID = re.compile(rb'\{"id": ?"([ !#-\[\]-~]*)", ?(?=")')  # as Triton's clients write it, with nothing escaped


class _Input(Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[Annotated[int, Meta(ge=0, le=2**63 - 1)], ...]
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


class _OnlyParameters(Struct, gc=False):
    parameters: dict[str, Any] | None = None


class _Forms(Struct, frozen=True, gc=False):
    """Which outputs are wanted as binary data."""

    by_default: bool = False
    exceptions: frozenset[str] = frozenset()


_ALL_JSON, _ALL_BINARY = _Forms(False), _Forms(True)
_read_document = JsonReader(_Document, "inputs").read
_skim = msgspec.json.Decoder(_OnlyParameters).decode


class HttpInference:
    """Turns HTTP requests into internal ones."""

    def __init__(self, gateway: Gateway, call_type: "type[InferCall] | None" = None) -> None:
        self.gateway = gateway
        self._call_type = call_type or InferCall
        self.parameters = ParameterReader(
            gateway,
            wrong_type="Unable to parse '{}'",
            wrong_value="Unable to parse '{}'",
            no_scalar="parameter '{}' has invalid type",
        )
        self._rules = HeaderRules(gateway.options.http, authenticates=gateway.guard.is_on)
        # For a JSON header that only describes binary tensors, by it, its leading id's size and the whole body's.
        self._plans: Memo[tuple[bytes, int, int], tuple[Plan, _Forms]] = Memo()

    def infer(self, connection: HttpConnection, http: HttpRequest, name: str, version: str) -> None:
        models, body = self.gateway.models, http.shared_body or http.body
        json_bytes = _json_length(http, len(body))
        text = body[:json_bytes] if type(body) is bytes else bytes(body[:json_bytes])
        model = models.direct.get((name, version)) or models.steer(
            name, version, http.headers, _sequence_id(text) if name in models.steerings else 0
        )
        if model.signature.decoupled:
            raise ServingError(
                Code.UNIMPLEMENTED,
                "HTTP end point doesn't support models with decoupled transaction policy; "
                "use generate_stream, or a gRPC stream",
            )
        call = self._call_type(self.gateway, connection, model)
        if accepted := http.headers.get(b"accept-encoding"):
            call.encoding = _choose_encoding(accepted)
        if json_bytes == len(body) <= LARGEST_PLAIN_BYTES and (plain := read_plain(text, self.gateway.limits)):
            self.submit(call, plain, http, version)
            return
        is_heavy = len(body) > HEAVY_BYTES and (json_bytes > HEAVY_BYTES or model.signature.checks_values)
        may_have_plan = json_bytes <= LARGEST_KEPT_HEAD_BYTES and not (is_heavy or self._rules.forwarded)
        if may_have_plan and (known := self._plans.get((text, 0, len(body))) or self._plan_after_id(text, body, call)):
            plan, call.forms = known
            request = plan.fill(body, model.signature, call.id)
            request.any_version = version in ANY_VERSION
            call.number = self.gateway.submit_checked(model, request, call)
            connection.exchange = call
        elif json_bytes == 0 and JSON_LENGTH in http.headers:
            call.forms = _ALL_BINARY
            self.submit(call, Request([_raw_input(model, body)], []), http, version)
        else:
            self.read_and_submit(call, partial(self._read, text, http, call), http, version, is_heavy=is_heavy)

    def read_and_submit(
        self, call: "HttpCall", read: Callable[[], Request], http: HttpRequest, version: str, *, is_heavy: bool
    ) -> None:
        """A heavy request is read and checked aside."""
        began_ns = monotonic_ns()
        if not is_heavy:
            self.submit(call, read(), http, version, began_ns)
            return

        def read_and_check() -> Request:
            check(call.model, request := read())
            return request

        def submit(request: Request) -> None:
            call.model = self.gateway.still_serving(call.model, version, request)
            self.submit(call, request, http, version, began_ns, is_checked=True)

        call.connection.aside(read_and_check, submit)

    def submit(
        self,
        call: "HttpCall",
        request: Request,
        http: HttpRequest,
        version: str,
        began_ns: int = 0,
        *,
        is_checked: bool = False,
    ) -> None:
        http.caller.require_model(call.model.name)  # again, in case a route has named another
        if not is_checked:
            check(call.model, request)
        request.any_version = version in ANY_VERSION
        if self._rules.forwarded:
            request.parameters = (request.parameters or {}) | self._rules.forward(dict(http.fields))
        call.id = request.id
        call.number = self.gateway.submit_checked(call.model, request, call, began_ns)
        call.connection.exchange = call

    def _plan_after_id(self, text: bytes, body: bytes | memoryview, call: "InferCall") -> tuple[Plan, _Forms] | None:
        found = _LEADING_ID.match(text)
        if found and (known := self._plans.get((text[found.end() :], found.end(), len(body)))):
            call.id = found[1].decode()
            return known
        return None

    def _read(self, text: bytes, http: HttpRequest, call: "InferCall") -> Request:
        body, limits = http.shared_body or http.body, self.gateway.limits
        document = _read_document(text, limits.max_json_depth)
        check_tensor_count(limits, len(document.inputs), len(document.outputs or ()))
        request = self._read_request(document, http, len(text), call)
        if len(text) == len(body) or len(text) > LARGEST_KEPT_HEAD_BYTES:
            return request
        # What is left of the parameters is for the scheduler or the model.
        id_bytes = found.end() if (found := _LEADING_ID.match(text)) else 0
        rest = text[id_bytes:]
        has_other_id = (b'"id"' in rest or b"\\" in rest) if id_bytes else document.id
        is_plain = not (has_other_id or document.parameters or call.treatments)
        if is_plain and all(_BINARY_SIZE in (entry.parameters or ()) for entry in document.inputs):
            *starts, _ = accumulate((len(tensor.data) for tensor in request.inputs), initial=len(text))
            self._plans.keep((rest, id_bytes, len(body)), (Plan(request, starts), call.forms))
        return request

    def _read_request(self, document: _Document, http: HttpRequest, json_bytes: int, call: "InferCall") -> Request:
        request = Request(self._read_inputs(document.inputs, http, json_bytes, call.model), [])
        if document.id:
            request.id = self.parameters.text("id", document.id)
        if parameters := document.parameters:
            if self.parameters.flag("binary_data_output", parameters.pop("binary_data_output", False)):
                call.forms = _ALL_BINARY
            if parameters:
                self.parameters.apply(parameters, request)
        if document.outputs:
            request.outputs = [output.name for output in document.outputs]
            self._read_outputs(document.outputs, http.caller, call)
        return request

    def _read_inputs(self, inputs: list[_Input], http: HttpRequest, position: int, model: Model) -> list[Tensor]:
        body, tensors = http.shared_body or http.body, list[Tensor]()
        for entry in inputs:
            name, options = entry.name, entry.parameters or {}
            check_shape(self.gateway.limits, name, entry.shape)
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
            elif place := self.parameters.place(http.caller, options):
                data = self.parameters.read_place(place, tensors)
            tensors.append(Tensor(name, entry.datatype, entry.shape, data))
        if position != len(body):
            raise invalid(
                f"unexpected additional input data for model '{model.name}': {len(body) - position} bytes follow "
                "those that binary_data_size accounts for"
            )
        return tensors

    def _read_outputs(self, outputs: list[_Output], caller: Caller, call: "InferCall") -> None:
        is_binary_by_name = {}
        for output in outputs:
            if not (options := output.parameters):
                continue
            name = self.parameters.text("name", output.name)
            if "binary_data" in options:
                is_binary_by_name[name] = self.parameters.flag("binary_data", options.pop("binary_data"))
                if is_binary_by_name[name] and REGION in options:
                    raise invalid(f"Output can't set both '{REGION}' and 'binary_data'; remove one from '{name}'")
            if options and (treatment := self.parameters.treatment(caller, call.model, name, options)):
                call.treatments = call.treatments | {name: treatment}
        by_default = call.forms.by_default
        call.forms = _Forms(by_default, frozenset(key for key, each in is_binary_by_name.items() if each != by_default))


class HttpCall:
    """A request that came over HTTP, while the scheduler has it."""

    __slots__ = ("connection", "gateway", "id", "model", "number")

    def __init__(self, gateway: Gateway, connection: HttpConnection, model: Model) -> None:
        self.gateway = gateway
        self.connection = connection
        self.model = model
        self.id = ""
        self.number = 0

    @property
    def origin(self) -> HttpConnection:
        return self.connection

    def respond(self, response: Response) -> None:
        raise NotImplementedError

    def abandon(self) -> None:
        self.gateway.scheduler.cancel(self.number)

    def drained(self) -> None:
        pass

    def _envelope(self) -> dict[str, Any]:
        envelope = {"model_name": self.model.name, "model_version": self.model.version}
        return {"id": self.id, **envelope} if self.id else envelope


class InferCall(HttpCall):
    binary_headers = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
    # Few requests change these, so they are not set for each.
    encoding = b""
    forms = _ALL_JSON
    treatments: Treatments = {}  # noqa: RUF012 (replaced, never changed)

    def respond(self, response: Response) -> None:
        if response.failure:
            self.connection.fail(response.failure)
            return
        outputs = response.outputs or []
        if self.treatments:
            treat(outputs, self.treatments)
            template = self._template(outputs)
        else:
            layout: list[object] = [self.forms]
            for tensor in outputs:
                layout += (tensor.name, tensor.datatype, tensor.shape, len(tensor.data))
            key = tuple(layout)
            template = self.model.reply_heads.get(key) or self.model.remember(key, self._template(outputs))

        head, in_json, in_tail, size_bytes = template
        if in_json:
            head %= tuple([encode_elements(outputs[index]) for index in in_json])
        if self.id or response.parameters:
            head = self._with_id_and_parameters(head, response)
        pieces: list[Payload] = [head]
        for index in in_tail:
            data = outputs[index].data
            pieces.append(data if type(data) is bytes else data.data)
        headers = self.binary_headers % len(head) if size_bytes else JSON
        if self.encoding:
            body = compress(b"".join(pieces), self.encoding)
            self.connection.reply(200, b"%bContent-Encoding: %b\r\n" % (headers, self.encoding), body)
        else:
            self.connection.reply_in_pieces(headers, pieces, len(head) + size_bytes)

    def _template(self, outputs: list[Tensor]) -> tuple[bytes, list[int], list[int], int]:
        """The JSON, with %b for each output's elements; which outputs those are, which follow it, and their size."""
        entries, in_json, in_tail = [], [], []
        for index, tensor in enumerate(outputs):
            entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            entries.append(entry)
            if type(self.treatments.get(tensor.name)) is Place:
                continue
            if self.forms.by_default != (tensor.name in self.forms.exceptions):
                entry["parameters"] = {_BINARY_SIZE: len(tensor.data)}
                in_tail.append(index)
            else:
                entry["data"] = Raw(b"\0")  # which JSON holds nowhere else
                in_json.append(index)
        head = encode({"model_name": self.model.name, "model_version": self.model.version, "outputs": entries})
        if in_json:
            head = head.replace(b"%", b"%%").replace(b"\0", b"%b")
        return head, in_json, in_tail, sum(len(outputs[index].data) for index in in_tail)

    def _with_id_and_parameters(self, head: bytes, response: Response) -> bytes:
        if not response.parameters:
            return b'{"id":%b,%b' % (encode(self.id), head[1:])
        envelope = self._envelope()
        envelope["parameters"] = response.parameters
        return encode(envelope)[:-1] + head[head.index(b',"outputs":') :]


def _json_length(http: HttpRequest, body_bytes: int) -> int:
    stated = http.headers.get(JSON_LENGTH)
    if stated is None:
        return body_bytes
    if stated.isdigit() and len(stated) < 20 and (json_bytes := int(stated)) <= body_bytes:
        return json_bytes
    raise invalid(
        f"inference header size should be in range (0, {body_bytes}), got: {stated.decode('latin-1')}; "
        "Inference-Header-Content-Length is the size of the JSON at the start of the body"
    )


def _sequence_id(text: bytes) -> int | str:
    """Read ahead of the rest, since it decides which version reads the rest."""
    if b'"sequence_id"' not in text:
        return 0
    try:
        parameters = _skim(text).parameters
    except (msgspec.MsgspecError, ValueError, RecursionError):
        parameters = _read_document(text).parameters
    found = (parameters or {}).get("sequence_id")
    return found if isinstance(found, int | str) else 0


def _raw_input(model: Model, body: bytes | memoryview) -> Tensor:
    """A body with no JSON at all is the model's one input, as a batch of one."""
    if len(model.signature.inputs) != 1:
        raise invalid(f"Raw request must only have 1 input, but model '{model.name}' has {len(model.signature.inputs)}")
    [(name, spec)] = model.signature.inputs.items()
    batch = (1,) if spec.is_batched else ()
    dims = spec.shape[len(batch) :]
    if spec.datatype == "BYTES":
        return Tensor(name, "BYTES", (*batch, *(abs(size) for size in dims)), payload(pack_strings([bytes(body)])))
    if dims.count(-1) > 1:
        raise invalid(f"The shape of the raw input '{name}' can not be deduced: it has several variable dimensions")
    variable_size = len(body) // (abs(prod(dims)) * ELEMENT_BYTES[spec.datatype])
    shape = (*batch, *(variable_size if size < 0 else size for size in dims))
    return Tensor(name, spec.datatype, shape, payload_slice(body, 0, len(body)))


@lru_cache(maxsize=64)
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
