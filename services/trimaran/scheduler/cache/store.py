"""Where the cache keeps its entries."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol, TypeAlias

OnEntry: TypeAlias = Callable[[bytes | None], None]

# What the local store spends on an entry besides its bytes: the key, two object headers and a place in the table.
ENTRY_OVERHEAD_BYTES = 256


class Store(Protocol):
    def get(self, key: bytes, on_entry: OnEntry) -> None:
        """`on_entry` is called exactly once, and soon: perhaps before this returns. It gets None for a miss."""

    def put(self, key: bytes, entry: bytes) -> None:
        """A store is free to forget any entry."""


class LocalStore:
    """In the scheduler's memory. The least recently used entries make room for new ones."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        self.evictions = 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: bytes, on_entry: OnEntry) -> None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        on_entry(entry)

    def put(self, key: bytes, entry: bytes) -> None:
        if _cost_bytes(entry) > self.capacity_bytes:
            return
        if (replaced := self._entries.pop(key, None)) is not None:
            self.size_bytes -= _cost_bytes(replaced)
        self._entries[key] = entry
        self.size_bytes += _cost_bytes(entry)
        while self.size_bytes > self.capacity_bytes:
            self.size_bytes -= _cost_bytes(self._entries.popitem(last=False)[1])
            self.evictions += 1


def _cost_bytes(entry: bytes) -> int:
    return len(entry) + ENTRY_OVERHEAD_BYTES
