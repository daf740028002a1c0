import math
import random
import tracemalloc

import numpy as np
import pytest

from trimaran.telemetry.distributions import WINDOW_NS, Histogram, Summary

SECOND_NS = 10**9


def test_a_histogram_has_one_last_bucket_which_takes_nan():
    histogram = Histogram([1, math.inf])
    for value in (math.nan, math.inf, -5):
        histogram.observe(value)
    assert histogram.buckets() == [(1, 1), (math.inf, 3)]


def test_quantiles_are_within_one_percent():
    generator, summary = random.Random(1), Summary()
    values = [int(generator.lognormvariate(13, 3)) for _ in range(5000)]
    for index, value in enumerate(values):
        summary.observe(value, index * 10**7)
    fractions = [0, 0.5, 0.9, 0.999, 1]
    expected = np.quantile(values, fractions, method="inverted_cdf")
    assert summary.quantiles(fractions, 50 * SECOND_NS) == pytest.approx(expected, rel=0.01)
    assert (summary.count, summary.sum) == (5000, sum(values))


def test_quantiles_forget_and_totals_do_not():
    summary = Summary()
    summary.observe(200, 0)
    summary.observe(7, 30 * SECOND_NS)
    assert summary.quantiles([1], WINDOW_NS - 1) == [200]
    assert summary.quantiles([1], WINDOW_NS) == [7]
    assert math.isnan(*summary.quantiles([1], WINDOW_NS + 30 * SECOND_NS))
    assert (summary.count, summary.sum) == (2, 207)


@pytest.mark.parametrize("interval_ns", [1, SECOND_NS // 10])
def test_a_summary_stays_small(interval_ns):
    summary = Summary()
    tracemalloc.start()
    for index in range(30_000):
        summary.observe(10**6 + 997 * index % 10**7, index * interval_ns)
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_bytes < 100_000
