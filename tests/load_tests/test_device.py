"""The busy share of a simulated device: its arithmetic, and that a real run reaches it."""

from dataclasses import astuple

import numpy as np
import pytest

from load_tests.device import BATCH_ROWS, SUBJECTS, measure_use, steady_use
from load_tests.servers import BenchmarkError
from tests.support.server import peer


def journal(first_s, count, *, sleep_s, gap_s, rows):
    start_s = first_s + np.arange(count) * (sleep_s + gap_s)
    return np.column_stack([start_s, start_s + sleep_s, np.full(count, rows)])


def test_busy_is_sleep_over_wall_time():
    use = steady_use(journal(5, 100, sleep_s=0.008, gap_s=0.002, rows=8), 0, 10)
    assert astuple(use) == pytest.approx((0.8, 8, 8000, 2000))


def test_other_runs_and_the_ends_of_this_one_are_left_out():
    batches = np.concatenate(
        [
            journal(0, 500, sleep_s=0.001, gap_s=0, rows=8),
            journal(10, 10, sleep_s=0.001, gap_s=0.099, rows=1),
            journal(11, 80, sleep_s=0.001, gap_s=0.001, rows=6),
            journal(11.16, 10, sleep_s=0.001, gap_s=0.099, rows=1),
            journal(20, 500, sleep_s=0.001, gap_s=0, rows=8),
        ]
    )
    assert astuple(steady_use(batches, 9, 19)) == pytest.approx((0.5, 6, 1000, 1000))


def test_one_long_stall_counts_in_full():
    batches = journal(0, 100, sleep_s=0.01, gap_s=0, rows=8)
    batches[50:, :2] += 0.2
    assert steady_use(batches, 0, 10).busy_share == pytest.approx(0.8)


def test_too_short_a_run_gives_no_figure():
    with pytest.raises(BenchmarkError, match="longer --duration"):
        steady_use(journal(0, 9, sleep_s=0.01, gap_s=0, rows=8), 0, 10)


@pytest.mark.slow
def test_both_kinds_of_model_time_their_batches():
    peer("h2load")
    subjects = [each for each in SUBJECTS if each.sleep_ms == 1]
    uses = measure_use("process", subjects, ["http"], duration_s=0.05, rounds=1)
    assert {subject.backend for subject, _ in uses} == {"simulated_device", "python"}
    for (use,) in uses.values():
        assert 0 < use.busy_share < 1
        assert 1 <= use.batch_rows <= BATCH_ROWS
        assert use.sleep_us >= 1000
