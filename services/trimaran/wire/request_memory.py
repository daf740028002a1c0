"""A bound on the memory that one process spends on open requests, shared so that no model can take it all."""

from trimaran.model.errors import unavailable
from trimaran.model.request import Request

# What the objects around the bytes take, roughly, so that tiny requests are bounded too.
_REQUEST_OVERHEAD_BYTES = 1024
_PARAMETER_OVERHEAD_BYTES = 128
# A model may hold this many times what is left free: the first to be overloaded gets 3/4, and the next 3/4 of the rest.
_HELD_PER_FREE_BYTE = 3
FAIR_SHARE = _HELD_PER_FREE_BYTE / (_HELD_PER_FREE_BYTE + 1)


def count_metadata_bytes(request: Request) -> None:
    """Makes `size_bytes` cover the ids and parameters, which a client can make as large as any tensor."""
    size_bytes = len(request.id)
    for tensor in request.inputs:
        size_bytes += len(tensor.data)
    if type(request.sequence_id) is str:
        size_bytes += len(request.sequence_id)
    if request.parameters:
        for name, value in request.parameters.items():
            size_bytes += _PARAMETER_OVERHEAD_BYTES + len(name) + (len(value) if type(value) is str else 0)
    request.size_bytes = size_bytes


class RequestMemory:
    __slots__ = ("free_bytes", "has_refused", "limit_bytes")

    def __init__(self, limit_bytes: int = 2**62) -> None:
        self.limit_bytes = self.free_bytes = limit_bytes
        self.has_refused = False  # a request was refused; cleared by whoever then frees memory


class MemoryShare:
    """What one model holds of the `RequestMemory`."""

    __slots__ = ("_held_bytes", "_memory")

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._held_bytes = 0

    def has_room(self, size_bytes: int, requests: int) -> bool:
        size_bytes += requests * _REQUEST_OVERHEAD_BYTES
        return self._held_bytes + size_bytes <= _HELD_PER_FREE_BYTE * (self._memory.free_bytes - size_bytes)

    def acquire(self, size_bytes: int, requests: int = 1) -> bool:
        """It is taken in any case. False if that is more than is fair: see `raise_unless_exempt`."""
        memory = self._memory
        size_bytes += requests * _REQUEST_OVERHEAD_BYTES
        self._held_bytes += size_bytes
        memory.free_bytes -= size_bytes
        return self._held_bytes <= _HELD_PER_FREE_BYTE * memory.free_bytes

    def release(self, size_bytes: int, requests: int = 1) -> None:
        size_bytes += requests * _REQUEST_OVERHEAD_BYTES
        self._held_bytes -= size_bytes
        self._memory.free_bytes += size_bytes

    def raise_unless_exempt(self, request: Request) -> None:
        """After a `acquire` that was not fair. Raises ServingError, unless no retry could do better.

        A request that is alone may have any size. A sequence under way may use the reserve, as its end frees memory.
        """
        memory = self._memory
        is_alone = memory.limit_bytes - memory.free_bytes == request.size_bytes + _REQUEST_OVERHEAD_BYTES
        if not (is_alone or (request.sequence_id and not request.sequence_start and memory.free_bytes >= 0)):
            memory.has_refused = True
            raise unavailable(
                f"Exceeds maximum queue size: the server is overloaded, and the model has its share of the "
                f"{memory.limit_bytes} bytes for open requests; retry later, add instances, or raise "
                "--request-memory-limit"
            )
