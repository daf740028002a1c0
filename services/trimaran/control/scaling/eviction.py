"""Chooses the models that give up their memory. It does no I/O."""

from collections.abc import Iterable
from typing import NamedTuple

# Longer than the time between two reports, so that a model in steady use is never idle.
IDLE_S = 1.5


class ModelMemory(NamedTuple):
    """A model that holds memory."""

    model: str
    staying_bytes: int
    leaving_bytes: int  # of instances that are stopping
    idle_s: float
    is_pinned: bool


def choose_evictions(usages: Iterable[ModelMemory], limit_bytes: int) -> list[str]:
    """The least recently used idle models, until the others fit in `limit_bytes` or none is left."""
    usages = sorted(usages, key=lambda each: -each.idle_s)
    excess_bytes = sum(each.staying_bytes for each in usages) - limit_bytes
    chosen = []
    for usage in usages:
        if excess_bytes > 0 and usage.staying_bytes and usage.idle_s >= IDLE_S and not usage.is_pinned:
            chosen.append(usage.model)
            excess_bytes -= usage.staying_bytes
    return chosen
