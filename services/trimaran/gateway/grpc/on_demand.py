"""An inference call under --load-on-demand."""

from collections import deque
from collections.abc import Callable

from trimaran.gateway.grpc.rpc import Rpc, Stream, parse
from trimaran.gateway.routing.on_demand import OnDemand, PendingRequest
from trimaran.model.errors import as_serving_error
from trimaran.wire.proto.inference_pb2 import ModelInferRequest

_NAME_TAG = b"\x0a"


def loading_first(on_demand: OnDemand | None, open_call: Callable[[Stream], Rpc]) -> Callable[[Stream], Rpc]:
    if on_demand is None:
        return open_call
    return lambda stream: _LoadingFirst(on_demand, stream, open_call(stream))


class _LoadingFirst(Rpc):
    """Keeps a request from the inner call while its model loads, and all that follows it, so that order is kept."""

    __slots__ = (
        "_held",
        "_inner",
        "_is_half_closed",
        "_is_shut_down",
        "_on_demand",
        "_pending",
        "_stream",
        "is_streaming",
    )

    carries_tensors = True

    def __init__(self, on_demand: OnDemand, stream: Stream, inner: Rpc) -> None:
        self._on_demand = on_demand
        self._stream = stream
        self._inner = inner
        self.is_streaming = inner.is_streaming
        self._held: PendingRequest | None = None
        self._pending: deque[bytes] = deque()
        self._is_half_closed = self._is_shut_down = False

    def receive(self, message: bytes) -> None:
        if self._pending:
            self._pending.append(message)
            self._stream.pause_reading()
        elif self._must_wait(model := _model_name(message)):
            self._pending.append(message)
            self._hold(model)
        else:
            self._inner.receive(message)

    def receive_shared(self, message: memoryview) -> None:
        if self._pending or self._must_wait(_model_name(message)):
            self.receive(bytes(message))
        else:
            self._inner.receive_shared(message)

    def half_closed(self) -> None:
        self._is_half_closed = True
        if not self._pending:
            self._inner.half_closed()

    def shut_down(self) -> None:
        self._is_shut_down = True
        if not self._pending:
            self._inner.shut_down()

    def cancelled(self) -> None:
        if self._held:
            self._held.abandon()
        self._pending.clear()
        self._inner.cancelled()

    def drained(self) -> None:
        self._inner.drained()

    def _must_wait(self, model: str) -> bool:
        """A caller cannot have a model loaded that it may not use. The inner call refuses it."""
        return self._on_demand.must_wait(model) and self._stream.caller.may_use(model)

    def _hold(self, model: str) -> None:
        self._held = self._on_demand.hold(model, sum(map(len, self._pending)), self._resume) or self._held

    def _resume(self) -> None:
        try:
            while self._pending:
                if self._must_wait(model := _model_name(self._pending[0])):
                    self._hold(model)
                    return
                self._inner.receive(self._pending.popleft())
            if self._is_half_closed:
                self._inner.half_closed()
            elif self._is_shut_down:
                self._inner.shut_down()
            if not self._stream.is_congested:  # or else the inner call resumes, once its client reads
                self._stream.resume_reading()
        except Exception as error:
            self._stream.finish(as_serving_error(error).failure)
            self.cancelled()


def _model_name(message: bytes | memoryview) -> str:
    """Every protobuf library writes it first, which saves parsing the request twice."""
    if message[:1] == _NAME_TAG and len(message) > 1 and message[1] < 0x80:
        return str(message[2 : 2 + message[1]], errors="replace")
    return parse(ModelInferRequest, bytes(message)).model_name
