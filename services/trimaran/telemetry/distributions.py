"""Histograms and summaries, in bounded memory."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import accumulate

WINDOW_NS = 60 * 10**9
_SLICES = 5
_SLICE_NS = WINDOW_NS // _SLICES
_SIGNIFICANT_BITS = 8  # rounds down by less than 1%

# From 100 µs to 100 s. Each is a series for every model and phase, so they are fewer than `latency.BOUNDS_NS`.
TIMING_BOUNDS_NS = (*(step * 10**exponent for exponent in range(4, 10) for step in (10, 25, 50)), 10**11)


class Histogram:
    __slots__ = ("_counts", "bounds", "sum")

    def __init__(self, bounds: Iterable[float]) -> None:
        """`bounds` are the buckets' inclusive upper bounds, ascending. The last bucket, +Inf, is implied."""
        self.bounds = tuple(bound for bound in bounds if bound != math.inf)
        self.sum = 0.0
        self._counts = [0] * (len(self.bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[-1 if math.isnan(value) else bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[float, int]]:
        """Each upper bound, +Inf too, with how many values did not exceed it."""
        return list(zip((*self.bounds, math.inf), accumulate(self._counts), strict=True))


class Timings:
    """A histogram of durations, for the request path: it keeps whole nanoseconds, and is shown in seconds."""

    __slots__ = ("counts", "sum_ns")

    def __init__(self) -> None:
        self.counts = [0] * (len(TIMING_BOUNDS_NS) + 1)
        self.sum_ns = 0

    def observe(self, duration_ns: int, times: int = 1) -> None:
        self.counts[bisect_left(TIMING_BOUNDS_NS, duration_ns)] += times
        self.sum_ns += duration_ns * times


class Summary:
    """Whole numbers: the count and sum of all, and quantiles of the last minute's.

    Values are rounded and tallied, so memory depends on their spread and not on their rate. The window slides in
    steps of a fifth.
    """

    __slots__ = ("_slice_end_ns", "_slices", "_tally", "count", "sum")

    def __init__(self) -> None:
        self.count = 0
        self.sum = 0
        self._slices: deque[tuple[int, dict[int, int]]] = deque(maxlen=_SLICES)  # start and tally, oldest first
        self._tally: dict[int, int] = {}  # the newest slice's
        self._slice_end_ns = 0

    def observe(self, value: int, now_ns: int, times: int = 1) -> None:
        self.count += times
        self.sum += value * times
        if now_ns >= self._slice_end_ns:
            self._tally, self._slice_end_ns = {}, now_ns + _SLICE_NS
            self._slices.append((now_ns, self._tally))
        if (excess_bits := value.bit_length() - _SIGNIFICANT_BITS) > 0:
            value = value >> excess_bits << excess_bits
        self._tally[value] = self._tally.get(value, 0) + times

    def quantiles(self, fractions: Sequence[float], now_ns: int) -> list[float]:
        """By nearest rank. NaN when the window is empty."""
        window: Counter[int] = Counter()
        for start_ns, tally in self._slices:
            if now_ns - start_ns < WINDOW_NS:
                window.update(tally)
        if not window:
            return [math.nan] * len(fractions)
        values = sorted(window)
        ranks = list(accumulate(window[value] for value in values))
        return [values[bisect_left(ranks, fraction * ranks[-1])] for fraction in fractions]
