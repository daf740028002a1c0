"""Queues of work on a GPU, and recordings of such work."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trimaran.cuda.driver import Context, check

HostBuffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]  # contiguous


class Graph:
    """Work recorded with its addresses and sizes, which one call queues again."""

    def __init__(self, context: Context, handle: Any) -> None:
        self.handle = handle
        self._context = context

    def close(self) -> None:
        with self._context as cu:
            check(cu.cuGraphExecDestroy(self.handle), "destroying a CUDA graph")


class Stream:
    """Its work runs in order, and is only known to be done after `synchronize`. For one thread at a time."""

    def __init__(self, context: Context, priority: int) -> None:
        with context as cu:
            flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = check(cu.cuStreamCreateWithPriority(flags, priority), "creating a CUDA stream")
        self.handle = int(self._stream)  # as other libraries take it
        self._context = context
        self._in_use: list[NDArray[np.uint8]] = []  # host buffers, kept alive for the copies that are queued

    def upload(self, address: int, source: HostBuffer) -> None:
        if (host := self._hold(source)).size:
            with self._context as cu:
                check(cu.cuMemcpyHtoDAsync(address, host.ctypes.data, host.size, self._stream), "copying to the GPU")

    def download(self, destination: HostBuffer, address: int) -> None:
        host = self._hold(destination)
        if not host.flags.writeable:
            raise ValueError("the destination of a copy from the GPU is read-only")
        if host.size:
            with self._context as cu:
                check(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.size, self._stream), "copying from the GPU")

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        if size_bytes:
            with self._context as cu:
                check(cu.cuMemcpyDtoDAsync(destination, source, size_bytes, self._stream), "copying on the GPU")

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        """Record what `enqueue` puts on this stream, without running it."""
        with self._context as cu:
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            check(cu.cuStreamBeginCapture(self._stream, mode), "capturing a CUDA graph")
            try:
                enqueue()
            except BaseException:
                status, partial = cu.cuStreamEndCapture(self._stream)
                if status == 0:
                    cu.cuGraphDestroy(partial)
                raise
            recording = check(cu.cuStreamEndCapture(self._stream), "capturing a CUDA graph")
            try:
                return Graph(self._context, check(cu.cuGraphInstantiate(recording, 0), "instantiating a CUDA graph"))
            finally:
                cu.cuGraphDestroy(recording)

    def launch(self, graph: Graph) -> None:
        with self._context as cu:
            check(cu.cuGraphLaunch(graph.handle, self._stream), "launching a CUDA graph")

    def synchronize(self) -> None:
        with self._context as cu:
            result = cu.cuStreamSynchronize(self._stream)
        self._in_use.clear()
        check(result, "running on the GPU")

    def close(self) -> None:
        self.synchronize()
        with self._context as cu:
            check(cu.cuStreamDestroy(self._stream), "destroying a CUDA stream")

    def _hold(self, buffer: HostBuffer) -> NDArray[np.uint8]:
        if not isinstance(buffer, np.ndarray):
            host = np.frombuffer(buffer, np.uint8)
        elif buffer.flags.c_contiguous:
            host = buffer.reshape(-1).view(np.uint8)  # not every dtype has the buffer protocol
        else:
            raise ValueError("a copy to or from the GPU needs a contiguous array")
        self._in_use.append(host)
        return host
