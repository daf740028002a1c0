"""The verdicts on a canary, with made-up counts and a fake clock."""

import random
from bisect import bisect_left

import pytest

from trimaran.control.activity import ActivityStats
from trimaran.control.traffic.canary import CanaryStep, judge
from trimaran.model.settings import Canary
from trimaran.telemetry.latency import BOUNDS_NS, BUCKETS

RULES = Canary(step_s=60, min_requests=50, max_error_rate=0.01, max_latency_ratio=1.5)


def done(successes=0, *, failures=0, rejections=0, ms=10.0, slow=0, slow_ms=0):
    counts = [0] * BUCKETS
    counts[bisect_left(BOUNDS_NS, ms * 1e6)] += successes - slow
    counts[bisect_left(BOUNDS_NS, slow_ms * 1e6)] += slow
    return ActivityStats(successes=successes, failures=failures, rejections=rejections, latency_counts=counts)


@pytest.mark.parametrize(
    ("elapsed_s", "canary", "stable", "action", "phrase"),
    [
        (60, done(50), done(950), "advance", "0 of its 50"),
        (59, done(500), done(950), "wait", "1 s of the step"),
        (9999, done(49), done(950), "wait", "49 of the 50"),
        (60, done(50), done(), "advance", ""),
        (60, done(99, failures=1), done(950), "advance", "1 of its 100"),
        (1, done(98, failures=2), done(950), "roll back", "2 of its 100 requests failed"),
        (1, done(failures=4), done(950), "wait", "4 of the 50"),
        (1, done(failures=5), done(950), "roll back", "5 of its 5"),
        (1, done(90, rejections=10), done(950), "roll back", "10 of its 100"),
        (60, done(89, failures=11), done(900, failures=100), "advance", ""),
        (60, done(70, failures=30), done(900, failures=100), "roll back", "against 10.0%"),
        (60, done(50, ms=12), done(950), "advance", ""),
        (60, done(50, ms=20), done(950), "roll back", "median latency"),
        (60, done(50, ms=20), done(9), "roll back", "median latency"),
        (30, done(50, ms=20), done(950), "wait", ""),
        (1, done(50, ms=50), done(950), "roll back", "median latency"),
        (60, done(100, slow=20, slow_ms=500), done(950), "roll back", "90th percentile latency"),
        (60, done(100, slow=2, slow_ms=500), done(950), "advance", ""),
        (60, done(50, ms=0.5), done(950, ms=0.1), "advance", ""),
    ],
)
def test_verdicts(elapsed_s, canary, stable, action, phrase):
    verdict = judge(RULES, elapsed_s, canary, stable)
    assert verdict.action == action
    assert phrase in verdict.reason


def test_a_step_counts_only_what_happened_in_it():
    step = CanaryStep(100, done(1000, failures=500), done(1000))
    assert step.judge(RULES, 159, done(1050, failures=500), done(2000), 0).action == "wait"
    assert step.judge(RULES, 160, done(1050, failures=500), done(2000), 0).action == "advance"


def test_a_canary_that_takes_all_is_compared_with_the_old_versions_past():
    step = CanaryStep(0, done(), done(1000))
    assert "median latency" in step.judge(RULES, 60, done(50, ms=20), done(1000), 0).reason


def test_a_canary_that_holds_requests_and_answers_none_is_rolled_back():
    step = CanaryStep(0, done(), done())
    assert step.judge(RULES, 500, done(), done(100), open_requests=0).action == "wait"
    assert step.judge(RULES, 520, done(1), done(100), open_requests=3).action == "wait"
    assert step.judge(RULES, 550, done(1), done(100), open_requests=3).action == "wait"
    assert step.judge(RULES, 551, done(1), done(100, ms=5000), open_requests=3).action == "wait"
    assert "without answering" in step.judge(RULES, 551, done(1), done(100), open_requests=3).reason


def test_clients_whose_requests_fail_on_every_version_seldom_sink_a_good_canary():
    chance = random.Random(1)

    def with_bad_clients(requests):
        failures = sum(chance.random() < 0.1 for _ in range(requests))
        return done(requests - failures, failures=failures)

    verdicts = [judge(RULES, 60, with_bad_clients(100), with_bad_clients(1900)).action for _ in range(300)]
    assert verdicts.count("roll back") <= 3
