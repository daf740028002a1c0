"""Chooses the models that give up their memory. It does no I/O."""

from collections.abc import Iterable
from typing import NamedTuple

# Longer than the time between two reports, so that a model in steady use is never idle.
IDLE_S = 1.5


class Resident(NamedTuple):
    """A model that holds memory."""

    model: str
    staying_bytes: int
    leaving_bytes: int  # of instances that are stopping
    idle_s: float
    is_pinned: bool


def choose_evictions(residents: Iterable[Resident], room_bytes: int) -> list[str]:
    """The least recently used idle models, until the others fit in `room_bytes` or none is left."""
    residents = sorted(residents, key=lambda each: -each.idle_s)
    excess_bytes = sum(each.staying_bytes for each in residents) - room_bytes
    chosen = []
    for resident in residents:
        if excess_bytes > 0 and resident.staying_bytes and resident.idle_s >= IDLE_S and not resident.is_pinned:
            chosen.append(resident.model)
            excess_bytes -= resident.staying_bytes
    return chosen
