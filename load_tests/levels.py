"""Says whether a server's processes hold level memory and descriptors. It does no I/O.

The first quarter of the samples is warm-up. The second is compared with the last, each by its lowest sample: a reload
or a burst raises some samples, but only a leak raises them all.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Those quarters of 2 million requests lie a million apart, so 3 bytes kept for each request are too many.
MOST_GROWTH_BYTES = 2 * 2**20
MOST_NEW_DESCRIPTORS = 2


class Use(NamedTuple):
    memory_bytes: int
    descriptors: int


Sample = Mapping[str, Use]  # by process


class Trend(NamedTuple):
    process: str
    early: Use
    late: Use

    @property
    def is_level(self) -> bool:
        return (
            self.late.memory_bytes - self.early.memory_bytes <= MOST_GROWTH_BYTES
            and self.late.descriptors - self.early.descriptors <= MOST_NEW_DESCRIPTORS
        )


def trends(samples: Sequence[Sample]) -> list[Trend]:
    """Of the processes that lived from the second quarter to the end."""
    early, late = _quarters(samples)
    lasting = [name for name in early[0] if name in late[-1]]
    return [Trend(name, _lowest(early, name), _lowest(late, name)) for name in lasting]


def process_counts(samples: Sequence[Sample]) -> tuple[int, int]:
    """Early and late. Workers that a reload leaves behind show here."""
    early, late = _quarters(samples)
    return min(map(len, early)), min(map(len, late))


def _quarters(samples: Sequence[Sample]) -> tuple[Sequence[Sample], Sequence[Sample]]:
    quarter = len(samples) // 4
    return samples[quarter : 2 * quarter], samples[-quarter:]


def _lowest(samples: Sequence[Sample], name: str) -> Use:
    return Use(*map(min, zip(*(sample[name] for sample in samples), strict=True)))
