"""The state behind the fake driver, in one process."""

import ctypes
import mmap
import os
import threading
from dataclasses import dataclass, field
from itertools import count

from ._types import CUresult

FIRST_ADDRESS = 0x0F00_0000_0000_0000  # no host pointer looks like this, so a mix-up cannot work by luck
ADDRESS_STEP = 1 << 40
GARBAGE = 0xCD


class Misuse(AssertionError):
    """Something that a real driver might let pass, with undefined results."""


class Refusal(Exception):
    """A status that a real driver returns."""

    def __init__(self, name):
        super().__init__(name)
        self.status = CUresult[f"CUDA_ERROR_{name}"]


@dataclass
class Allocation:
    device: int
    descriptor: int  # a memfd, which is how another process maps it
    data: mmap.mmap
    opened_from: bytes = b""  # the IPC handle
    references: int = 1


@dataclass
class Queue:
    device: int
    priority: int
    waiting: list = field(default_factory=list)  # nothing runs before somebody waits for it
    recording: list | None = None
    recording_is_spoiled: bool = False


class Machine:
    def __init__(self, gpus, memory_bytes, compute_capability):
        self.gpus = gpus
        self.memory_bytes = memory_bytes  # of each GPU, as each process sees it
        self.compute_capability = compute_capability
        self.is_initialised = False
        self.active_devices = set()  # those with a context
        self.fault = None  # once set, every call that needs a context fails with it
        self.allocations, self.pinned, self.streams, self.recordings, self.graphs = {}, {}, {}, {}, {}
        self.graph_launches = 0
        self.pageable_copies = 0
        self.numbers = count(1)
        self.lock = threading.RLock()
        self._thread = threading.local()

    @classmethod
    def from_environment(cls):
        gpus = int(os.environ.get("FAKE_GPU_COUNT", "1"))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            gpus = min(gpus, len([name for name in visible.split(",") if name]))
        return cls(
            gpus,
            int(os.environ.get("FAKE_GPU_MEMORY_BYTES", str(1 << 28))),
            os.environ.get("FAKE_GPU_COMPUTE_CAPABILITY", "8.0"),
        )

    @property
    def contexts(self):
        """This thread's stack of device numbers."""
        return vars(self._thread).setdefault("contexts", [])

    def current_device(self):
        if self.fault:
            raise Refusal(self.fault)
        if not self.contexts:
            raise Refusal("INVALID_CONTEXT")
        return self.contexts[-1]

    def free_bytes(self):
        device = self.current_device()
        own = [found for found in self.allocations.values() if found.device == device and not found.opened_from]
        return self.memory_bytes - sum(len(found.data) for found in own)

    def map(self, descriptor, opened_from=b""):
        address = FIRST_ADDRESS + next(self.numbers) * ADDRESS_STEP
        self.allocations[address] = Allocation(self.current_device(), descriptor, mmap.mmap(descriptor, 0), opened_from)
        return address

    def unmap(self, address):
        os.close(self.allocations.pop(address).descriptor)

    def view(self, address, size_bytes):
        """Device memory, as a kernel sees it."""
        offset = address % ADDRESS_STEP
        found = self.allocations.get(address - offset)
        if found is None or offset + size_bytes > len(found.data):
            raise Misuse(f"{size_bytes} bytes at {address:#x} are not inside a live allocation")
        return memoryview(found.data)[offset : offset + size_bytes]

    def host_view(self, address, size_bytes):
        """Returns a function that gives the memory, and fails if it was pinned and has since been freed."""
        if type(address) is not int or not 0 < address < FIRST_ADDRESS:
            raise Misuse(f"{address!r} is not a host address")
        base = next((base for base, data in self.pinned.items() if base <= address < base + len(data)), None)
        self.pageable_copies += base is None

        def view():
            if base is not None and address + size_bytes > base + len(self.pinned.get(base, b"")):
                raise Misuse("a copy runs past the end of pinned memory, or after it was freed")
            return memoryview((ctypes.c_char * size_bytes).from_address(address)).cast("B")

        return view

    def queue(self, stream):
        found = self.streams.get(int(stream))
        if found is None or found.device != self.current_device():
            raise Misuse(f"{int(stream)} is not a live stream of the current context")
        return found

    def enqueue(self, stream, work):
        queue = self.queue(stream)
        (queue.waiting if queue.recording is None else queue.recording).append(work)

    def drain(self, queue):
        self.refuse_while_recording([queue])
        while queue.waiting and not self.fault:
            queue.waiting.pop(0)()
        self.current_device()

    def refuse_while_recording(self, queues):
        for queue in queues:
            if queue.recording is not None:
                queue.recording_is_spoiled = True
                raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
