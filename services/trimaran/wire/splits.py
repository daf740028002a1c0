"""The choice among a model's versions. Gateways and schedulers make it alike, so a key gets one answer everywhere."""

from bisect import bisect
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate
from random import random
from typing import Generic, TypeVar

from trimaran.wire.proto.control_pb2 import Split

T = TypeVar("T")


class WeightedChoice(Generic[T]):
    """Each target has a stretch of the line from 0 to 1, so a change of shares moves only the keys that it must."""

    def __init__(self, split: Split, by_revision: Mapping[int, T]) -> None:
        self.targets = [by_revision[each.revision] for each in split.shares]
        self._ends = list(accumulate(each.share for each in split.shares[:-1]))
        self._salt = split.model.encode() + b"\0"  # or the same users would try every model's canary

    def pick(self, key: bytes | str | int | None) -> T:
        """At random for a key that is empty or 0."""
        return self.targets[bisect(self._ends, self._point(key) if key else random())]

    def _point(self, key: bytes | str | int) -> float:
        text = key if isinstance(key, bytes) else str(key).encode(errors="backslashreplace")
        return int.from_bytes(blake2b(self._salt + text, digest_size=6).digest()) / 2**48
