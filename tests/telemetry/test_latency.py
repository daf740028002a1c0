import random
from bisect import bisect_left

import numpy as np
import pytest

from trimaran.telemetry.latency import BOUNDS_NS, BUCKETS, add_counts, quantile_s


def counted(latencies_s):
    counts = [0] * BUCKETS
    for latency_s in latencies_s:
        counts[bisect_left(BOUNDS_NS, latency_s * 1e9)] += 1
    return counts


@pytest.mark.parametrize("median_s", [0.0002, 0.013, 4])
@pytest.mark.parametrize("fraction", [0.5, 0.9, 0.99])
def test_a_quantile_is_within_a_tenth_of_the_true_one(median_s, fraction):
    chance = random.Random(1)
    latencies_s = [median_s * chance.lognormvariate(0, 0.6) for _ in range(5000)]
    assert quantile_s(counted(latencies_s), fraction) == pytest.approx(np.quantile(latencies_s, fraction), rel=0.1)


def test_the_edges():
    assert quantile_s([], 0.99) is quantile_s([0, 0], 0.5) is None
    assert quantile_s(counted([10_000]), 0.5) == 800
    assert 0 < quantile_s(counted([0]), 0.5) <= 1e-5


def test_rows_may_leave_out_their_trailing_zeros():
    assert add_counts([[1], [], [2, 0, 3]]) == [3, 0, 3]
