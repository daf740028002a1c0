"""The verdict on one step of a canary. It takes counts and the time, and does no I/O."""

from math import sqrt
from typing import Literal, NamedTuple

from trimaran.control.activity import ActivityStats
from trimaran.model.settings import Canary

# Each with the answers that both sides need for it. With fewer, one pause would decide the tail.
_QUANTILES = (("median", 0.5, 1), ("90th percentile", 0.9, 50))
# With fewer in a step, as when the canary takes all the traffic, the old version's totals are used.
_FEWEST_STABLE_ANSWERS = 10
_NOISE_S = 0.001
# This many failures can end a step before `min_requests`, if the remaining requests could not offset them.
_EARLY_FAILURES = 5
_STALL_S = 30
_STALL_LATENCIES = 20  # for a model so slow that 30 s of silence is nothing unusual


class Verdict(NamedTuple):
    action: Literal["wait", "advance", "roll back"]
    reason: str


def judge(
    rules: Canary, elapsed_s: float, canary: ActivityStats, stable: ActivityStats, stalled_s: float = 0
) -> Verdict:
    """`canary` and `stable` are what the two have done in this step. For `stalled_s` the canary has ended nothing."""
    if stable.successes and stalled_s > max(_STALL_S, _STALL_LATENCIES * (stable.latency_s(0.9) or 0)):
        return Verdict("roll back", f"it has held requests for {stalled_s:.0f} s without answering one")
    needed, answered = rules.min_requests or 1, canary.ended
    failures = canary.failures + canary.rejections
    out_of = max(answered, needed)
    if (answered >= needed or failures >= _EARLY_FAILURES) and failures / out_of > _allowed(rules, stable, out_of):
        return Verdict(
            "roll back",
            f"{failures} of its {answered} requests failed, against {_failure_rate(stable):.1%} of the old version's "
            f"(max_error_rate is {rules.max_error_rate:g})",
        )
    if answered < needed:
        return Verdict("wait", f"it has answered {answered} of the {needed} requests that a step needs")
    if elapsed_s < rules.step_s:
        # A step's first requests meet cold caches, so only a glaring difference ends it early.
        if slowness := _slowness(rules, canary, stable, leeway=2):
            return Verdict("roll back", slowness)
        return Verdict("wait", f"{rules.step_s - elapsed_s:.0f} s of the step are left")
    if slowness := _slowness(rules, canary, stable, leeway=1):
        return Verdict("roll back", slowness)
    return Verdict("advance", f"{failures} of its {answered} requests failed")


class CanaryStep:
    """Follows one step through the two revisions' running totals."""

    def __init__(self, now_s: float, canary: ActivityStats, stable: ActivityStats) -> None:
        self._started_s = self._progress_s = now_s
        self._canary, self._stable = canary, stable
        self._ended = canary.ended

    def judge(
        self, rules: Canary, now_s: float, canary: ActivityStats, stable: ActivityStats, open_requests: int
    ) -> Verdict:
        if not open_requests or canary.ended != self._ended:
            self._progress_s, self._ended = now_s, canary.ended
        elapsed_s, stalled_s = now_s - self._started_s, now_s - self._progress_s
        if (in_step := stable.since(self._stable)).ended >= _FEWEST_STABLE_ANSWERS:
            stable = in_step
        return judge(rules, elapsed_s, canary.since(self._canary), stable, stalled_s)


def _failure_rate(stats: ActivityStats) -> float:
    return (stats.failures + stats.rejections) / max(1, stats.ended)


def _allowed(rules: Canary, stable: ActivityStats, requests: int) -> float:
    """The old version's failure rate, plus three standard deviations for chance, plus `max_error_rate`."""
    usual = _failure_rate(stable)
    return usual + 3 * sqrt(usual * (1 - usual) / requests) + rules.max_error_rate


def _slowness(rules: Canary, canary: ActivityStats, stable: ActivityStats, leeway: float) -> str:
    for name, fraction, fewest_answers in _QUANTILES:
        if min(canary.successes, stable.successes) < fewest_answers:
            continue
        new_s, old_s = canary.latency_s(fraction) or 0, stable.latency_s(fraction) or 0
        if new_s > max(old_s * rules.max_latency_ratio * leeway, old_s + _NOISE_S):
            return (
                f"its {name} latency is {new_s * 1000:.3g} ms, against the old version's {old_s * 1000:.3g} ms "
                f"(max_latency_ratio is {rules.max_latency_ratio:g})"
            )
    return ""
