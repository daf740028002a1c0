"""Which sequence holds which slot of which instance, and which sequences wait for one."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Slot(NamedTuple):
    worker_id: str
    number: int


@dataclass(slots=True)
class _Instance(Generic[T]):
    holders: dict[int, T] = field(default_factory=dict)
    # A heap of free numbers. Only the lowest of those never used is listed, so a huge count costs nothing.
    free: list[int] = field(default_factory=lambda: [0])


class Slots(Generic[T]):
    """A sequence takes the lowest free slot number across the open instances, first come first served."""

    def __init__(self, per_instance: int) -> None:
        self._per_instance = per_instance
        self._instances: dict[str, _Instance[T]] = {}
        self._open: dict[str, _Instance[T]] = {}
        self._backlog: OrderedDict[T, None] = OrderedDict()

    def set_open(self, worker_id: str, is_open: bool) -> None:
        """A closed instance keeps the sequences that it has, and gets no others."""
        instance = self._instances.setdefault(worker_id, _Instance())
        if is_open:
            self._open[worker_id] = instance
        else:
            self._open.pop(worker_id, None)

    def remove_instance(self, worker_id: str) -> list[T]:
        """Returns its sequences, which go to the front of the backlog."""
        self._open.pop(worker_id, None)
        displaced = list(self._instances.pop(worker_id).holders.values())
        for sequence in reversed(displaced):
            self._backlog[sequence] = None
            self._backlog.move_to_end(sequence, last=False)
        return displaced

    def restore(self, worker_id: str, holders: dict[int, T]) -> list[T]:
        """Put sequences back in the slots that they had, where those are free. Returns those that it could."""
        instance = self._instances[worker_id]
        restored = {number: each for number, each in holders.items() if number not in instance.holders}
        instance.holders |= restored
        numbers = range(min(max(instance.holders, default=-1) + 2, self._per_instance))
        instance.free = [number for number in numbers if number not in instance.holders]
        return list(restored.values())

    def is_in_use(self, worker_id: str) -> bool:
        return bool(self._instances[worker_id].holders)

    def join(self, sequence: T) -> None:
        self._backlog[sequence] = None

    def leave(self, sequence: T, slot: Slot | None) -> None:
        if slot is None:
            del self._backlog[sequence]
        else:
            instance = self._instances[slot.worker_id]
            del instance.holders[slot.number]
            heapq.heappush(instance.free, slot.number)

    def assign(self) -> Iterator[tuple[T, Slot]]:
        """Give the free slots to the backlog."""
        while self._backlog and (slot := self.best_vacancy()):
            sequence, _ = self._backlog.popitem(last=False)
            instance = self._instances[slot.worker_id]
            instance.holders[heapq.heappop(instance.free)] = sequence
            if not instance.free and len(instance.holders) < self._per_instance:
                instance.free.append(len(instance.holders))
            yield sequence, slot

    def best_vacancy(self) -> Slot | None:
        best = None
        for worker_id, instance in self._open.items():
            if instance.free and (best is None or instance.free[0] < best.number):
                best = Slot(worker_id, instance.free[0])
        return best
