"""--max-receiving-size, for one gateway or for all of a machine's together."""

import mmap
from pathlib import Path

from trimaran.model.errors import ServingError, invalid, unavailable

_COUNTER_BYTES = 8


class ReceiveLimit:
    """The memory of all the bodies that have begun to arrive and are not yet on their way to a model."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0

    def change(self, old_bytes: int, new_bytes: int) -> bool:
        """One holder now has this much. False if it has grown past the limit, and must release it."""
        self.held_bytes += new_bytes - old_bytes
        return new_bytes <= old_bytes or self.held_bytes <= self.max_bytes

    def refusal(self, size_bytes: int) -> ServingError:
        limit = f"the {self.max_bytes} bytes of --max-receiving-size"
        if size_bytes > self.max_bytes:
            return invalid(f"the request alone is larger than {limit}")
        return unavailable(f"the requests that are arriving fill {limit}; retry shortly")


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
