"""ModelInfer and ModelStreamInfer."""

from collections import deque
from functools import partial
from time import monotonic_ns

from trimaran.gateway.access.callers import Need
from trimaran.gateway.access.headers import HeaderRules
from trimaran.gateway.aside import HEAVY_BYTES, Aside
from trimaran.gateway.core import Gateway, check
from trimaran.gateway.grpc.bulk import parse_request
from trimaran.gateway.grpc.codec import RequestReader, encode_parameters, encode_response, field_prefix
from trimaran.gateway.grpc.plans import GrpcPlans
from trimaran.gateway.grpc.rpc import Rpc, Stream, not_one_request
from trimaran.gateway.models import ANY_VERSION, Model
from trimaran.gateway.outputs import Treatments, treat
from trimaran.gateway.parameters import EMPTY_FINAL_RESPONSE
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.errors import Code, Failure, ServingError, unavailable
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Payload
from trimaran.wire.proto.inference_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse

_MOST_OPEN_CALLS = 10_000  # on one stream; beyond that we stop reading it
_STOPPING = unavailable("Server is stopping; open the stream again").failure
_UNTREATED: Treatments = {}
_FINAL_FLAGS = {is_final: encode_parameters({"triton_final_response": is_final}) for is_final in (False, True)}


class GrpcInference:
    """Turns gRPC requests into internal ones."""

    def __init__(self, gateway: Gateway, rules: HeaderRules) -> None:
        self.gateway = gateway
        self._rules = rules
        self._reader = RequestReader(gateway)
        self.plans = GrpcPlans()

    def admit(self, stream: Stream, model: str) -> None:
        """For each message, since a stream may outlast its credential. Raises ServingError."""
        guard = self.gateway.guard
        stream.caller = caller = guard.identify(stream.headers)
        caller.require(Need.INFER)
        caller.require_model(model)
        guard.spend(caller)

    def choose(self, message: ModelInferRequest, stream: Stream) -> Model:
        """Raises ServingError."""
        models, spelling = self.gateway.models, (message.model_name, message.model_version)
        if self.gateway.guard.is_on:
            self.admit(stream, spelling[0])
        return models.direct.get(spelling) or models.steer(*spelling, stream.headers, _sequence_id(message))

    def read(
        self,
        message: bytes | memoryview,
        parsed: ModelInferRequest,
        raw: list[Payload],
        stream: Stream,
        call: "UnaryInfer | _StreamCall",
    ) -> Request:
        """A request that has passed its model's signature. Raises ServingError."""
        call.treatments = {}
        request = self._reader.read(parsed, raw, call.model, stream.caller, call.treatments)
        request.any_version = parsed.model_version in ANY_VERSION
        if self._rules.forwarded:
            request.parameters = (request.parameters or {}) | self._rules.forward(stream.headers)
        elif not (parsed.parameters or call.treatments) and type(call) is UnaryInfer:
            self.plans.learn(message, parsed, request)
        check(call.model, request)
        return request


def _sequence_id(message: ModelInferRequest) -> int | str:
    found = message.parameters.get("sequence_id")
    return (found.int64_param or found.uint64_param or found.string_param) if found else 0


def _has_elements_to_read(raw: list[Payload], model: Model) -> bool:
    return not raw or model.signature.checks_values


class UnaryInfer(Rpc):
    __slots__ = ("_aside", "_id", "_inference", "_number", "_stream", "model", "treatments")
    carries_tensors = True

    def __init__(self, inference: GrpcInference, stream: Stream) -> None:
        self._inference = inference
        self._stream = stream
        self._number = 0
        self._aside: Aside | None = None

    @property
    def origin(self) -> Stream:
        return self._stream

    def receive(self, message: bytes | memoryview) -> None:
        if self._number or self._aside:
            raise not_one_request()
        inference, gateway = self._inference, self._inference.gateway
        known, name = inference.plans.find(message), ""
        try:
            if known and (model := gateway.models.direct.get(known.spelling)) and not model.signature.decoupled:
                self.model, self.treatments, name = model, _UNTREATED, model.name
                self._id = str(message[known.id_span], "ascii") if known.id_span else ""
                if gateway.guard.is_on:
                    inference.admit(self._stream, name)
                request = known.plan.fill(message, model.signature, self._id)
                request.any_version = known.spelling[1] in ANY_VERSION
                self._number = gateway.submit_checked(model, request, self)
                return
            began_ns = monotonic_ns()
            parsed, raw = parse_request(message, gateway.limits)
            name = parsed.model_name
            self._read(message, parsed, raw, began_ns)
        except ServingError as error:
            gateway.metrics.count_refusal(name, error)
            raise

    receive_shared = receive

    def _read(self, message: bytes | memoryview, parsed: ModelInferRequest, raw: list[Payload], began_ns: int) -> None:
        inference = self._inference
        self.model = inference.choose(parsed, self._stream)
        if self.model.signature.decoupled:
            raise ServingError(
                Code.UNIMPLEMENTED,
                "ModelInfer RPC doesn't support models with decoupled transaction policy; use ModelStreamInfer",
            )
        self._id = parsed.id
        if len(message) > HEAVY_BYTES and _has_elements_to_read(raw, self.model):
            read = partial(inference.read, message, parsed, raw, self._stream, self)
            submit = partial(self._submit_late, parsed.model_version, began_ns)
            self._aside = Aside(inference.gateway.budget, len(message), read, submit, self._refuse)
        else:
            request = inference.read(message, parsed, raw, self._stream, self)
            self._number = inference.gateway.submit_checked(self.model, request, self, began_ns)

    def _submit_late(self, version: str, began_ns: int, request: Request) -> None:
        gateway = self._inference.gateway
        self.model = gateway.still_serving(self.model, version, request)
        self._number = gateway.submit_checked(self.model, request, self, began_ns)

    def _refuse(self, error: Exception) -> None:
        error = as_serving_error(error)
        self._inference.gateway.metrics.count_refusal(self.model.name, error)
        self._stream.finish(error.failure)

    def half_closed(self) -> None:
        if not (self._number or self._aside):
            raise not_one_request()

    def cancelled(self) -> None:
        if self._aside:
            self._aside.abandon()
        self._inference.gateway.scheduler.cancel(self._number)

    def respond(self, response: Response) -> None:
        if response.failure:
            self._stream.finish(response.failure)
            return
        outputs = response.outputs or []
        if self.treatments:
            treat(outputs, self.treatments)
        self._stream.send(encode_response(self.model, self._id, outputs, response.parameters))
        self._stream.finish()


class StreamInfer(Rpc):
    """Answers leave in the order of their requests, except those of decoupled models, which leave as they come."""

    is_streaming = carries_tensors = True

    def __init__(self, inference: GrpcInference, stream: Stream) -> None:
        self._inference = inference
        self.redact = inference.gateway.redact
        self._scheduler = inference.gateway.scheduler
        self.origin = self._stream = stream
        self._errors_end_it = stream.headers.get(b"triton_grpc_error", b"").lower() == b"true"
        self._open: set[_StreamCall] = set()
        self._in_order: deque[_StreamCall] = deque()
        self._owed_bytes: dict[int, int] = {}  # credit that is held back while the client does not read
        self._is_paused = False
        self._is_ending = False  # it finishes, with `_status`, once no call is open
        self._status: Failure | None = None
        self._aside: Aside | None = None  # it is reading a heavy request
        self._unread: deque[bytes | memoryview | None] = deque()  # what came meanwhile; None is the client's end

    def receive(self, message: bytes | memoryview) -> None:
        if self._aside:
            self._unread.append(message)
            self._stream.pause_reading()
            return
        inference, gateway, began_ns = self._inference, self._inference.gateway, monotonic_ns()
        request, raw = parse_request(message, gateway.limits)
        call = _StreamCall(self, request)
        self._open.add(call)
        try:
            if self._is_ending:  # or a busy stream would stay open until the server gives up on it
                raise _STOPPING.error()
            call.model = inference.choose(request, self._stream)
            if len(message) > HEAVY_BYTES and _has_elements_to_read(raw, call.model):
                read = partial(inference.read, message, request, raw, self._stream, call)
                submit = partial(self._submit_late, call, request.model_version, began_ns)
                self._aside = Aside(gateway.budget, len(message), read, submit, partial(self._refuse_late, call))
            else:
                self._submit(call, inference.read(message, request, raw, self._stream, call), began_ns)
        except ServingError as error:
            self._refuse(call, request.model_name, error)
        self._regulate()

    def _submit(self, call: "_StreamCall", request: Request, began_ns: int) -> None:
        call.number = self._inference.gateway.submit_checked(call.model, request, call, began_ns)
        if not call.model.signature.decoupled:
            self._in_order.append(call)

    def _refuse(self, call: "_StreamCall", model: str, error: ServingError) -> None:
        self._inference.gateway.metrics.count_refusal(model, error)
        self._in_order.append(call)
        call.respond(Response(0, None, True, error.failure))

    def _submit_late(self, call: "_StreamCall", version: str, began_ns: int, request: Request) -> None:
        call.model = self._inference.gateway.still_serving(call.model, version, request)
        self._submit(call, request, began_ns)
        self._catch_up()

    def _refuse_late(self, call: "_StreamCall", error: Exception) -> None:
        self._refuse(call, call.model.name, as_serving_error(error))
        self._catch_up()

    def _catch_up(self) -> None:
        self._aside = None
        try:
            while self._unread and not self._aside:
                if (message := self._unread.popleft()) is None:
                    self.half_closed()
                else:
                    self.receive(message)
        except Exception as error:
            self._stream.finish(as_serving_error(error).failure)
            self.cancelled()
        self._regulate()

    receive_shared = receive

    def half_closed(self) -> None:
        if self._aside:
            self._unread.append(None)
        else:
            self._is_ending, self._status = True, None
            self._regulate()

    def shut_down(self) -> None:
        if not self._is_ending:
            self._is_ending, self._status = True, _STOPPING
            self._regulate()

    def cancelled(self) -> None:
        for call in self._open:
            self._scheduler.cancel(call.number)
        if self._aside:
            self._aside.abandon()
        self._open.clear()
        self._in_order.clear()
        self._unread.clear()

    def drained(self) -> None:
        for number, size_bytes in self._owed_bytes.items():
            self._scheduler.credit(number, size_bytes)
        self._owed_bytes.clear()
        self._regulate()

    def deliver(self, call: "_StreamCall", response: Response, message: list[Payload] | None) -> None:
        if call.number and call.model.signature.decoupled:
            self._send(call, response, message)
        else:
            call.held = (response, message)
            while self._in_order and (held := self._in_order[0].held):
                self._send(self._in_order.popleft(), *held)
        self._regulate()

    def _send(self, call: "_StreamCall", response: Response, message: list[Payload] | None) -> None:
        if response.failure and self._errors_end_it:
            self._stream.finish(response.failure)
            self.cancelled()
            return
        if message:
            self._stream.send(message)
        if response.final:
            self._open.discard(call)
        elif self._stream.is_congested:
            self._owed_bytes[call.number] = self._owed_bytes.get(call.number, 0) + response.credit_bytes
        else:
            self._scheduler.credit(call.number, response.credit_bytes)

    def _regulate(self) -> None:
        """Finish when all is done. Until then, take no more requests from a client that does not read its answers."""
        if self._is_ending and not self._open:
            self._stream.finish(self._status)
            return
        should_pause = self._stream.is_congested or len(self._open) >= _MOST_OPEN_CALLS or self._aside is not None
        if should_pause != self._is_paused:
            self._is_paused = should_pause
            (self._stream.pause_reading if should_pause else self._stream.resume_reading)()


class _StreamCall:
    __slots__ = ("_id", "_rpc", "_wants_empty_final", "held", "model", "number", "treatments")

    def __init__(self, rpc: StreamInfer, request: ModelInferRequest) -> None:
        self._rpc = rpc
        self._id = request.id
        parameters = request.parameters
        self._wants_empty_final = EMPTY_FINAL_RESPONSE in parameters and parameters[EMPTY_FINAL_RESPONSE].bool_param
        self.model: Model  # there once it has a number
        self.number = 0  # stays 0 for a request that was refused here
        self.treatments: Treatments = {}
        self.held: tuple[Response, list[Payload] | None] | None = None

    @property
    def origin(self) -> Stream:
        return self._rpc.origin

    def respond(self, response: Response) -> None:
        self._rpc.deliver(self, response, self._encode(response))

    def _encode(self, response: Response) -> list[Payload] | None:
        """The pieces of a ModelStreamInferResponse, or None if the client is not to hear of this response."""
        if response.outputs is not None:
            if self.treatments:
                treat(response.outputs, self.treatments)
            pieces = encode_response(self.model, self._id, response.outputs, response.parameters)
            pieces.append(_FINAL_FLAGS[response.final])
            return [field_prefix(ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, sum(map(len, pieces))), *pieces]
        if not response.failure and not (response.final and self._wants_empty_final):
            return None
        bare = ModelInferResponse(id=self._id)
        if self.number:
            bare.model_name = self.model.name
            bare.MergeFromString(_FINAL_FLAGS[response.final])
        error_message = (
            self._rpc.redact(response.failure.message or response.failure.code.name) if response.failure else ""
        )
        return [ModelStreamInferResponse(error_message=error_message, infer_response=bare).SerializeToString()]
