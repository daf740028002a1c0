"""An inference call whose inputs and outputs are JSON values."""

from typing import Any

from trimaran.gateway.aside import HEAVY_BYTES
from trimaran.gateway.doors.values import read_value, to_value
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.infer import HttpCall, HttpInference
from trimaran.gateway.http.request import HttpRequest
from trimaran.gateway.limits import check_tensor_count
from trimaran.gateway.models import Model
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Array, from_array

# Bounds on a call that is split, since it counts once against a rate limit and its answers are kept until the last.
_MOST_ROWS = 16_384
_MOST_GATHERED_BYTES = 16 * 1024**2


class ValuesCall(HttpCall):
    """More rows than the model takes go a batch at a time, each batch when the one before it has been answered."""

    def __init__(self, inference: HttpInference, connection: HttpConnection, model: Model, http: HttpRequest) -> None:
        super().__init__(inference.gateway, connection, model)
        self.http = http
        self._inference = inference
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Any] = {}
        self._gathered_bytes = 0
        self._rows = self._sent_rows = 0  # both stay 0 for a call that is not split

    @classmethod
    def infer(
        cls, inference: HttpInference, connection: HttpConnection, http: HttpRequest, name: str, version: str
    ) -> None:
        models = inference.gateway.models
        try:
            model = models.direct.get((name, version)) or models.steer(name, version, http.headers, 0)
        except ServingError as error:
            raise reworded(error, cls.not_found(name, version)) from None
        if model.signature.decoupled:
            problem = f"model '{name}' streams its answers, which this API cannot; use generate_stream or gRPC"
            raise ServingError(Code.UNIMPLEMENTED, problem)
        call = cls(inference, connection, model, http)
        inference.read_and_submit(call, call._read, http, version, is_heavy=len(http.body) > HEAVY_BYTES)

    @staticmethod
    def not_found(name: str, version: str) -> str:
        """In the platform's words."""
        raise NotImplementedError

    def read(self) -> dict[str, Any]:
        """The value of each input. It may run aside. Raises ServingError."""
        raise NotImplementedError

    def answer(self, outputs: dict[str, Any]) -> None:
        raise NotImplementedError

    def respond(self, response: Response) -> None:
        if response.failure:
            self.connection.fail(response.failure)
            return
        for tensor in response.outputs or ():
            self._gathered_bytes += len(tensor.data)
            value = to_value(tensor, self.model.signature.outputs[tensor.name])
            if tensor.name in self._outputs:
                self._outputs[tensor.name] += value
            else:
                self._outputs[tensor.name] = value
        if self._sent_rows >= self._rows:
            self.answer(self._outputs)
            return
        if self._gathered_bytes > _MOST_GATHERED_BYTES:
            problem = f"the answer is larger than {_MOST_GATHERED_BYTES} bytes"
            self.connection.fail(invalid(f"{problem}; send at most {self._sent_rows} rows at a time").failure)
            return
        version = self.model.version  # one answer comes from one version
        if self.model.revision_id not in self.gateway.models.by_revision:
            self.model = self.gateway.models.find(self.model.name, version)
        self._inference.submit(self, self._next_batch(), self.http, version)

    def _read(self) -> Request:
        signature, limits, values = self.model.signature, self.gateway.limits, self.read()
        check_tensor_count(limits, len(values), 0)
        inputs = self._inputs = {name: read_value(name, value, signature, limits) for name, value in values.items()}
        rows = {len(array) if array.ndim and signature.inputs[name].is_batched else 0 for name, array in inputs.items()}
        if len(rows) == 1 and max(rows) > signature.max_batch_size:
            self._rows = max(rows)
            if self._rows > _MOST_ROWS:
                raise invalid(f"the request has {self._rows} rows; send at most {_MOST_ROWS} at a time")
            return self._next_batch()
        return Request([from_array(name, array) for name, array in inputs.items()], [])

    def _next_batch(self) -> Request:
        start = self._sent_rows
        self._sent_rows = end = start + self.model.signature.max_batch_size
        return Request([from_array(name, array[start:end]) for name, array in self._inputs.items()], [])


def reworded(error: ServingError, not_found: str) -> ServingError:
    return ServingError(Code.NOT_FOUND, not_found) if error.code == Code.NOT_FOUND else error
