"""The buckets that latencies are counted in. They are the same everywhere, so counts can be added up."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

# About a quarter apart, and round, so that 1, 2.5 and 5 of each decade are among them.
_STEPS = (100, 125, 150, 200, 250, 300, 400, 500, 600, 800)

# Inclusive upper bounds from 10 µs to 800 s. `bisect_left` finds a latency's bucket, and a last one takes the rest.
BOUNDS_NS: tuple[int, ...] = tuple(step * 10**exponent for exponent in range(2, 10) for step in _STEPS)
BUCKETS = len(BOUNDS_NS) + 1


def add_counts(rows: Iterable[Sequence[int]]) -> list[int]:
    """A row may leave out its trailing zeros."""
    return [sum(column) for column in zip_longest(*rows, fillvalue=0)]


def quantile_s(counts: Sequence[int], fraction: float) -> float | None:
    """Interpolated within its bucket, as Prometheus does. None if nothing was counted."""
    rank = fraction * sum(counts)
    for bucket, count in enumerate(counts):
        if count and rank <= count:
            low_ns = BOUNDS_NS[bucket - 1] if bucket else 0
            high_ns = BOUNDS_NS[min(bucket, len(BOUNDS_NS) - 1)]
            return (low_ns + (high_ns - low_ns) * rank / count) / 1e9
        rank -= count
    return None
