"""An array in GPU memory that came through DLPack.

numpy does the bookkeeping of capsules for it, in the belief that the memory is the host's. It must never read it.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from trimaran import cuda
from trimaran.backends.python import dlpack
from trimaran.backends.python.errors import TritonModelException
from trimaran.model.tensor import Array, Shape

_device = cache(cuda.Device)


def capsule_of(source: Any) -> Any:
    """PyTorch exports a tensor only while its GPU is the current one, which a model need not have chosen."""
    if not hasattr(source, "__dlpack__"):
        return source
    device_type, device_id = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else dlpack.CPU_DEVICE
    if device_type not in dlpack.CUDA_DEVICE_TYPES:
        return source.__dlpack__()
    try:
        with _device(device_id).selected():
            return source.__dlpack__()
    except cuda.CudaError as error:
        raise TritonModelException(f"a tensor on the GPU cannot be read: {error}") from None


class GpuArray:
    def __init__(self, capsule: object) -> None:
        """Consumes the capsule. Its memory lives as long as this, or any capsule made from this."""
        self.device = dlpack.device_of(capsule)
        owner = dlpack.to_array(dlpack.relabel(capsule, dlpack.CPU_DEVICE))
        if not owner.flags.c_contiguous:
            raise TritonModelException(
                "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored in C-Order are "
                "supported: copy it first, as with tensor.contiguous()"
            )
        self.shape: Shape = owner.shape
        self.dtype = owner.dtype
        self._address, self._size_bytes = owner.ctypes.data, owner.nbytes
        # numpy may take what it imports to be read-only, and would copy that to export it.
        interface = {
            "data": (self._address, False),
            "shape": self.shape,
            "typestr": f"|V{owner.itemsize}",
            "version": 3,
        }
        self._exporter = _Opaque(np.asarray(_Opaque(owner, __array_interface__=interface)).view(self.dtype))

    def to_capsule(self) -> Any:
        return dlpack.relabel(dlpack.to_capsule(self._exporter.array), self.device)

    def wait(self) -> None:
        """For whatever stream is computing it."""
        try:
            _device(self.device[1]).synchronize()
        except cuda.CudaError as error:
            raise TritonModelException(f"a tensor on the GPU cannot be read: {error}") from None

    def to_host(self) -> Array:
        self.wait()
        try:
            data = _device(self.device[1]).read(self._address, self._size_bytes)
        except cuda.CudaError as error:
            raise TritonModelException(f"a tensor on the GPU cannot be read: {error}") from None
        return np.ndarray(self.shape, self.dtype, data)


class _Opaque(SimpleNamespace):
    """Holds an array that a debugger or a logger must not print."""

    def __init__(self, array: Array, **more: object) -> None:
        super().__init__(array=array, **more)

    def __repr__(self) -> str:
        return "<GPU memory>"
