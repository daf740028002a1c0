"""One budget for the bodies that all of a machine's gateways are receiving."""

import mmap
from pathlib import Path

from trimaran.gateway.limits import ReceiveLimit

_COUNTER_BYTES = 8


class SharedReceiveLimit(ReceiveLimit):
    """Each gateway writes only its own counter in a mapped file, so there is no lock, and a restart clears its part."""

    def __init__(self, max_bytes: int, file: Path, replica: int, replicas: int) -> None:
        super().__init__(max_bytes)
        with file.open("a+b") as opened:
            opened.truncate(replicas * _COUNTER_BYTES)
            self._counters = memoryview(mmap.mmap(opened.fileno(), 0)).cast("q")
        self._replica = replica
        self._counters[replica] = 0

    def change(self, old_bytes: int, new_bytes: int) -> bool:
        super().change(old_bytes, new_bytes)
        self._counters[self._replica] = self.held_bytes
        return new_bytes <= old_bytes or sum(self._counters) <= self.max_bytes
