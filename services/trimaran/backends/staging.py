"""Pinned host memory, through which a batch passes on its way to a GPU and back."""

import logging
from collections.abc import Iterable

import numpy as np

from trimaran.cuda import CudaError, Device, PinnedMemory
from trimaran.model.datatypes import numpy_dtype
from trimaran.model.tensor import Array, Tensor

logger = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 64


class Staging:
    """One block, handed out in pieces for a batch at a time. Between batches it grows to fit, up to `max_bytes`."""

    def __init__(self, device: Device, max_bytes: int) -> None:
        self._device = device
        self._max_bytes = max_bytes
        self._memory: PinnedMemory | None = None
        self._taken_bytes = 0
        self._refused_bytes = 0  # of this batch
        self._wanted_bytes = 0  # by the largest batch so far

    @property
    def size_bytes(self) -> int:
        return self._memory.size_bytes if self._memory else 0

    def reserve(self, sizes_bytes: Iterable[int]) -> None:
        """Make room for a batch of such pieces. Nothing may be taken at the time."""
        wanted_bytes = min(sum(map(_aligned, sizes_bytes)), self._max_bytes)
        if wanted_bytes <= self.size_bytes:
            return
        wanted_bytes = min(max(wanted_bytes, 2 * self.size_bytes), self._max_bytes)  # pinning is slow: do it seldom
        try:
            self.close()
            self._memory = self._device.allocate_pinned(wanted_bytes)
        except CudaError as error:
            self._max_bytes = 0
            logger.warning("copies to and from the GPU use ordinary memory, as %s", error)

    def take(self, size_bytes: int) -> Array | None:
        """Bytes that are the caller's until the first `take` after `release`, or None if they do not fit."""
        start = self._taken_bytes
        if not start:
            self.reserve([max(size_bytes, self._wanted_bytes)])
        if self._memory is None or not 0 < size_bytes <= self.size_bytes - start:
            self._refused_bytes += _aligned(size_bytes)
            return None
        self._taken_bytes += _aligned(size_bytes)
        return self._memory.array[start : start + size_bytes]

    def join(self, tensors: list[Tensor]) -> Array | None:
        """The tensors' numbers in one flat array that is taken from here, so that the host copies each byte once."""
        staged = self.take(sum(len(tensor.data) for tensor in tensors))
        if staged is None:
            return None
        np.concatenate([np.frombuffer(tensor.data, np.uint8) for tensor in tensors], out=staged)
        return staged.view(numpy_dtype(tensors[0].datatype))

    def release(self) -> None:
        self._wanted_bytes = max(self._wanted_bytes, self._taken_bytes + self._refused_bytes)
        self._taken_bytes = self._refused_bytes = 0

    def close(self) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.close()


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
