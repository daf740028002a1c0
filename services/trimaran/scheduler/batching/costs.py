"""What a batch costs, learned from the batches that have run."""

from collections import defaultdict, deque
from itertools import combinations
from statistics import median_low

_WINDOW_BATCHES = 128  # older ones are forgotten, so that a slow spell passes
_REFIT_BATCHES = 16
_HIGH_QUANTILE = 0.95
_TRUSTED_BATCHES = 3  # how many a size class needs before it overrules the line
_MIN_SIZE_RATIO = 1.5  # sizes closer than this say more about noise than about the slope
_NOISE_RATIO = 1.25  # durations further apart than this differ by more than noise
_EVIDENCE_DECAY = 0.99  # at each fit

# The fixed cost as a multiple of a batch's size: the first guess, and the most that is believed. The guess is high
# because that leads to large batches, which soon correct it.
_GUESSED_FIXED_SIZES = 32
_MAX_FIXED_SIZES = 64


class BatchCosts:
    """A batch's size is its rows, times its padded length if it has one.

    A line through the recent batches (a fixed cost, and a cost for each unit of size) prices the sizes that have not
    run lately. A size that has run has its own price. Everything is a median or a quantile, so a cold start or a
    stall misleads nothing. Until the first batch has run, all are free.
    """

    def __init__(self) -> None:
        self.fixed_size: float = _GUESSED_FIXED_SIZES  # the size that costs as much as running a batch at all
        self._recent: deque[tuple[int, int]] = deque(maxlen=_WINDOW_BATCHES)  # (size, duration)
        self._batches = 0
        self._informative_size = 0.0  # how large a batch must be to say more about the line than is known
        self._unit_ns = 0.0
        self._unit_ns_by_class: dict[int, float] = {}
        self._high_ratio = 1.0

    def typical_ns(self, size: int) -> int:
        return int((self.fixed_size + size) * self._unit_ns_by_class.get(_size_class(size), self._unit_ns))

    def high_ns(self, size: int) -> int:
        """What few batches of this size exceed."""
        return int(self.typical_ns(size) * self._high_ratio)

    def record(self, size: int, duration_ns: int) -> None:
        if not self._batches:
            self.fixed_size = _GUESSED_FIXED_SIZES * size
            self._informative_size = 3 * size
        as_expected = 1 / _NOISE_RATIO < duration_ns / (self.typical_ns(size) + 1) < _NOISE_RATIO
        is_surprise = not as_expected and _size_class(size) not in self._unit_ns_by_class
        self._recent.append((size, max(1, duration_ns)))
        self._batches += 1
        if is_surprise or self._batches < _REFIT_BATCHES or not self._batches % _REFIT_BATCHES:
            self._fit()

    def _fit(self) -> None:
        classes = defaultdict(list)
        for size, duration_ns in self._recent:
            classes[_size_class(size)].append((size, duration_ns))
        self._fit_fixed_size([classes[size_class] for size_class in sorted(classes)])

        units_ns = {
            size_class: [duration_ns / (self.fixed_size + size) for size, duration_ns in batches]
            for size_class, batches in classes.items()
        }
        self._unit_ns = median_low([unit_ns for each in units_ns.values() for unit_ns in each])
        self._unit_ns_by_class = {
            size_class: median_low(each) for size_class, each in units_ns.items() if len(each) >= _TRUSTED_BATCHES
        }
        ratios = sorted(
            unit_ns / self._unit_ns_by_class.get(size_class, self._unit_ns)
            for size_class, each in units_ns.items()
            for unit_ns in each
        )
        self._high_ratio = ratios[int(_HIGH_QUANTILE * (len(ratios) - 1))]

    def _fit_fixed_size(self, classes: list[list[tuple[int, int]]]) -> None:
        """Theil and Sen's line through one batch of each class. A quiet spell leaves what a busy one taught."""
        points = [_middle(batches) for batches in classes]
        largest = points[-1][0]
        trusted_ns = [ns for (_, ns), batches in zip(points, classes, strict=True) if len(batches) >= _TRUSTED_BATCHES]
        rises_plainly = bool(trusted_ns) and trusted_ns[-1] >= _NOISE_RATIO * trusted_ns[0]
        self._informative_size *= _EVIDENCE_DECAY
        slopes = [
            (large_ns - small_ns) / (large - small)
            for (small, small_ns), (large, large_ns) in combinations(points, 2)
            if large >= _MIN_SIZE_RATIO * small
        ]
        if slopes and (rises_plainly or largest >= self._informative_size):
            self._informative_size = max(self._informative_size, largest / 2)
            most = _MAX_FIXED_SIZES * largest
            slope = median_low(slopes)
            fixed_size = median_low([ns / slope - size for size, ns in points]) if slope > 0 else most
            self.fixed_size = min(max(0, fixed_size), most)


def _middle(batches: list[tuple[int, int]]) -> tuple[int, int]:
    return sorted(batches, key=lambda batch: batch[1])[(len(batches) - 1) // 2]


def _size_class(size: int) -> int:
    """The size with all but its three leading bits cleared: exact up to 8, and within a quarter above."""
    dropped_bits = max(0, size.bit_length() - 3)
    return size >> dropped_bits << dropped_bits
