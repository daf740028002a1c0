"""Memory on a GPU, and page-locked memory on the host. Neither is released until it is closed."""

import ctypes
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trimaran.cuda.driver import Context, CudaError, check

IPC_HANDLE_BYTES = 64


class DeviceMemory:
    def __init__(self, context: Context, address: int, size_bytes: int, release: Callable[[int], Any]) -> None:
        self.address = address
        self.size_bytes = size_bytes
        self._context = context
        self._release = release

    @classmethod
    def allocate(cls, context: Context, size_bytes: int) -> Self:
        with context as cu:
            # The driver refuses an empty allocation, but an empty tensor needs an address too.
            address = check(cu.cuMemAlloc(max(size_bytes, 1)), f"allocating {size_bytes} bytes of GPU memory")
        return cls(context, int(address), size_bytes, cu.cuMemFree)

    @classmethod
    def open_ipc(cls, context: Context, handle: bytes) -> Self:
        if len(handle) != IPC_HANDLE_BYTES:
            raise CudaError(f"a CUDA IPC handle has {IPC_HANDLE_BYTES} bytes, not {len(handle)}")
        with context as cu:
            struct = cu.CUipcMemHandle()
            ctypes.memmove(struct.getPtr(), handle, IPC_HANDLE_BYTES)
            flags = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
            address = int(check(cu.cuIpcOpenMemHandle(struct, flags), "opening a CUDA IPC handle"))
            try:
                base, size_bytes = check(cu.cuMemGetAddressRange(address), "measuring shared GPU memory")
            except CudaError:
                cu.cuIpcCloseMemHandle(address)
                raise
        return cls(context, address, int(base) + size_bytes - address, cu.cuIpcCloseMemHandle)

    def ipc_handle(self) -> bytes:
        """What another process, and only another, can open."""
        with self._context as cu:
            struct = check(cu.cuIpcGetMemHandle(self.address), "making a CUDA IPC handle")
        return ctypes.string_at(struct.getPtr(), IPC_HANDLE_BYTES)

    def close(self) -> None:
        """No queued work may still use the memory. Closing twice is harmless."""
        address, self.address, self.size_bytes = self.address, 0, 0
        if address:
            with self._context:
                check(self._release(address), "releasing GPU memory")


class PinnedMemory:
    """Host memory that a GPU reads and writes directly, so that copies neither block nor pass through the driver."""

    def __init__(self, context: Context, size_bytes: int) -> None:
        with context as cu:
            pointer = check(cu.cuMemHostAlloc(max(size_bytes, 1), 0), f"pinning {size_bytes} bytes of host memory")
        self.address = int(pointer)
        self.size_bytes = size_bytes
        contents = memoryview((ctypes.c_char * size_bytes).from_address(self.address))
        self.array: NDArray[np.uint8] = np.frombuffer(contents, np.uint8)
        self._context = context

    def close(self) -> None:
        """No view of `array` may be used afterwards. Closing twice is harmless."""
        address, self.address, self.size_bytes = self.address, 0, 0
        self.array = np.empty(0, np.uint8)
        if address:
            with self._context as cu:
                check(cu.cuMemFreeHost(address), "releasing pinned memory")
