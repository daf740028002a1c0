"""Clients send the same request time after time, with other values. What surrounds the values is read only once."""

from typing import Generic, TypeVar

from trimaran.model.request import Request
from trimaran.model.signature import Signature
from trimaran.model.tensor import BULK_BYTES, Tensor, payload_slice

K = TypeVar("K")
V = TypeVar("V")

# A longer head is read anew each time, so that a memo stays small.
LARGEST_KEPT_HEAD_BYTES = 2048
_MOST_KEPT = 1024


class Memo(dict[K, V], Generic[K, V]):
    """A dict with a bound. It forgets everything at once, which costs a hit nothing."""

    __slots__ = ()

    def keep(self, key: K, value: V, most: int = _MOST_KEPT) -> V:
        if len(self) >= most:
            self.clear()
        self[key] = value
        return value


class Plan:
    """Where a request's tensors lie in its body, and what it asks for."""

    __slots__ = ("_inputs", "_outputs", "_passed", "_rows", "_size_bytes")

    def __init__(self, request: Request, starts: list[int]) -> None:
        self._inputs = [
            (tensor.name, tensor.datatype, tensor.shape, start, start + len(tensor.data))
            for tensor, start in zip(request.inputs, starts, strict=True)
        ]
        self._outputs = list(dict.fromkeys(request.outputs))
        self._passed: Signature | None = None  # it accepts this request whatever the values
        self._rows = self._size_bytes = 0

    def fill(self, body: bytes | memoryview, signature: Signature, request_id: str = "") -> Request:
        """A request that has passed the signature. Raises ServingError."""
        inputs, is_small = [], len(body) < BULK_BYTES
        for name, datatype, shape, start, end in self._inputs:
            data = body[start:end] if is_small else payload_slice(body, start, end - start)
            inputs.append(Tensor(name, datatype, shape, data))
        request = Request(inputs, self._outputs, 0, 0, self._rows, self._size_bytes, False, request_id)
        if signature is not self._passed:
            signature.check(request)
            self._passed = None if signature.checks_values else signature
            self._rows, self._size_bytes = request.rows, request.size_bytes
        return request
