import random

import pytest

from trimaran.scheduler.batching.costs import BatchCosts


def gpu_ns(rows):
    return 8_000_000 + 250_000 * rows


def taught(sizes, cost_ns=gpu_ns, costs=None):
    costs = costs or BatchCosts()
    for size in sizes:
        costs.record(size, int(cost_ns(size)))
    return costs


def test_sizes_that_never_ran_are_priced_by_the_line():
    costs = taught([1, 4, 8])
    assert costs.fixed_size == pytest.approx(32)
    assert costs.typical_ns(64) == pytest.approx(gpu_ns(64), rel=0.01)


def test_a_model_with_no_fixed_cost_overrules_the_first_guess():
    costs = taught([1, 2] * 4, lambda rows: 1e6 * rows)
    assert costs.typical_ns(32) == pytest.approx(32e6, rel=0.01)


def test_a_size_that_has_run_has_its_own_price():
    costs = taught([1, 2, 4, 8, 16] * 16, lambda rows: 50e6 if rows == 8 else gpu_ns(rows))
    assert [costs.typical_ns(rows) for rows in (4, 8)] == pytest.approx([gpu_ns(4), 50e6], rel=0.01)


def test_the_high_price_covers_nearly_every_batch_and_no_more():
    chance = random.Random(0)
    costs = taught([1, 8, 16] * 128, lambda rows: gpu_ns(rows) * chance.uniform(1, 2))
    assert 1.8 < costs.high_ns(8) / gpu_ns(8) < 2.15


def test_a_cold_start_is_outvoted_at_once():
    costs = BatchCosts()
    costs.record(1, 900_000_000)
    assert taught([1], costs=costs).high_ns(1) == pytest.approx(gpu_ns(1), rel=0.01)


def test_a_slow_spell_is_noticed_and_then_forgotten():
    costs = taught([4, 16] * 64)
    assert taught([4] * 32, lambda rows: 3 * gpu_ns(rows), costs).high_ns(16) > 2.5 * gpu_ns(16)
    assert taught([1, 4, 16] * 48, costs=costs).high_ns(16) == pytest.approx(gpu_ns(16), rel=0.01)


def test_a_quiet_night_leaves_what_the_day_taught():
    chance = random.Random(0)
    costs = taught([1, 8, 32] * 16, lambda rows: 8e6 + 1e6 * rows)
    taught([1] * 1000 + [2], lambda rows: (8e6 + 1e6 * rows) * chance.uniform(0.9, 1.1), costs)
    assert costs.typical_ns(32) == pytest.approx(40e6, rel=0.05)
