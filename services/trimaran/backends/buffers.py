"""The memory that batches are gathered into. Fresh memory costs a page fault for each 4 KiB, so it is used again."""

import threading
import weakref

import numpy as np

from trimaran.model.tensor import BULK_BYTES, Array, Payload

_MAX_KEPT = 16  # a few inputs, for the batch that runs, the one before it and the next


class Buffers:
    """One is used again only when no array refers to it, so a runtime may keep an input, or return it as an output."""

    def __init__(self) -> None:
        self._kept: list[tuple[Array, weakref.ref[Array]]] = []  # each with its last user
        self._lock = threading.Lock()

    def join(self, payloads: list[Payload]) -> Payload:
        size_bytes = sum(map(len, payloads))
        if size_bytes < BULK_BYTES or type(payloads[0]) is bytes:
            return b"".join(payloads)
        return np.concatenate([np.frombuffer(each, np.uint8) for each in payloads], out=self._take(size_bytes))

    def _take(self, size_bytes: int) -> Array:
        with self._lock:
            free = [index for index, (_, user) in enumerate(self._kept) if user() is None]
            if fitting := [index for index in free if len(self._kept[index][0]) >= size_bytes]:
                memory, _ = self._kept.pop(min(fitting, key=lambda index: len(self._kept[index][0])))
            else:
                memory = np.empty(size_bytes, np.uint8)
                if free or len(self._kept) >= _MAX_KEPT:  # one that is too small makes way, or else the oldest
                    del self._kept[free[0] if free else 0]
            array = np.frombuffer(memory.data, np.uint8, size_bytes)  # every view of this array keeps it alive
            self._kept.append((memory, weakref.ref(array)))
            return array
