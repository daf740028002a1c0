import pytest

from load_tests.levels import Use, process_counts, trends

MIB = 2**20
REQUESTS_PER_SAMPLE = 50_000


@pytest.mark.parametrize(
    ("use_at", "is_level"),
    [
        (lambda n: Use(50 * MIB, 30), True),
        (lambda n: Use(min(n, 10) * 5 * MIB, 30), True),
        (lambda n: Use(50 * MIB + n % 3 * 20 * MIB, 30 + n % 4 * 10), True),
        (lambda n: Use(50 * MIB + n * REQUESTS_PER_SAMPLE * 3, 30), False),
        (lambda n: Use(50 * MIB + n * REQUESTS_PER_SAMPLE * 8 + n % 3 * 20 * MIB, 30), False),
        (lambda n: Use(50 * MIB, 30 + n // 2), False),
    ],
    ids=["flat", "warm-up", "bursts", "3 bytes a request", "a leak under bursts", "a descriptor every other reload"],
)
def test_only_a_leak_is_not_level(use_at, is_level):
    [trend] = trends([{"gateway": use_at(n)} for n in range(40)])
    assert trend.is_level is is_level


def test_replaced_workers_have_no_trend_but_are_counted():
    use = Use(MIB, 1)
    replaced = [{"gateway": use, f"worker {n}": use} for n in range(40)]
    assert [trend.process for trend in trends(replaced)] == ["gateway"]
    assert process_counts(replaced) == (2, 2)
    assert process_counts([{f"worker {k}": use for k in range(n)} for n in range(40)]) == (10, 30)
