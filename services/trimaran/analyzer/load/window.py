"""What a generator saw in a stretch of time."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

_MAX_KINDS_OF_ERROR = 20


def _times() -> "array[float]":
    return array("f")


@dataclass
class Window:
    duration_s: float = 0
    busy_s: float = 0  # the CPU time of the busiest generator
    due: int = 0  # requests that an open loop sent
    late_s: float = 0  # how late in all, of those that had a free slot
    # One for each answer:
    latencies_s: "array[float]" = field(default_factory=_times)  # from when it was due
    service_s: "array[float]" = field(default_factory=_times)  # from when it was sent
    first_s: "array[float]" = field(default_factory=_times)  # from when it was due to its first response, on a stream
    responses: int = 0
    abandoned_s: "array[float]" = field(default_factory=_times)  # the waits of those that timed out or were never sent
    errors: Counter[str] = field(default_factory=Counter)

    def count_error(self, message: str) -> None:
        is_counted = message in self.errors or len(self.errors) < _MAX_KINDS_OF_ERROR
        self.errors[message if is_counted else "other errors"] += 1


def in_turn(windows: Sequence[Window]) -> Window:
    """The sum of windows that followed each other."""
    total = Window()
    for window in windows:
        for name, value in vars(window).items():
            so_far = getattr(total, name)
            so_far += value  # in place, since a long run has many
            setattr(total, name, so_far)
    return total


def side_by_side(windows: Sequence[Window]) -> Window:
    """The sum of several generators' windows of the same time."""
    total = in_turn(windows)
    total.duration_s /= len(windows)
    total.busy_s = max(window.busy_s for window in windows)
    return total
