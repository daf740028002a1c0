"""From windows to figures, with no I/O."""

from collections.abc import Sequence

import numpy as np

from trimaran.analyzer.load.window import Window, in_turn
from trimaran.analyzer.load.workload import Load
from trimaran.analyzer.results import Latencies, Result
from trimaran.model.tensor import Array

STEADY_WINDOWS = 3
_BUSY_SHARE = 0.85
_MIN_KEPT_UP_SHARE = 0.9
_FEW_ANSWERS = 100


def is_steady(windows: Sequence[Window], load: Load, tolerance: float) -> bool:
    """Whether the last windows agree in pace and in median latency, each within `tolerance` of their mean."""
    last = windows[-STEADY_WINDOWS:]
    if len(last) < STEADY_WINDOWS or not all(window.latencies_s for window in last):
        return False
    # Random arrivals vary by themselves, so an open loop's pace is judged against what was sent.
    paces = [len(each.latencies_s) / (max(1, each.due) if load.rate_per_s else each.duration_s) for each in last]
    medians = [np.median(window.latencies_s) for window in last]
    return all(np.abs(np.array(values) / np.mean(values) - 1).max() <= tolerance for values in (paces, medians))


def is_overloaded(windows: Sequence[Window], load: Load) -> bool:
    """Whether an open loop's backlog grew in each of the last windows, so that waiting will not steady it."""
    return len(windows) >= STEADY_WINDOWS and all(_falls_behind(each, load) for each in windows[-STEADY_WINDOWS:])


def _falls_behind(window: Window, load: Load) -> bool:
    offered = (load.rate_per_s or 0) * window.duration_s
    ended = len(window.latencies_s) + window.errors.total()
    return bool(ended < min(_MIN_KEPT_UP_SHARE * offered, offered - 3 * offered**0.5))  # more than by chance


def with_omitted(latencies_s: Array) -> Array:
    """Adds the requests that a closed loop did not send while it waited for a slow answer.

    A caller who kept to the loop's mean pace would have sent one every mean latency, and each would have waited
    until the slow answer came. At most as many are added as there were.
    """
    interval_s = latencies_s.mean()
    missed = np.maximum(0, latencies_s // interval_s - 1).astype(np.int64)
    places = np.arange(missed.sum()) - np.repeat(np.cumsum(missed) - missed, missed) + 1
    return np.concatenate([latencies_s, np.repeat(latencies_s, missed) - places * interval_s])


def summarize(windows: Sequence[Window], tail: Window, load: Load, limit_ms: float | None, steady: bool) -> Result:
    """Every window counts, so that no stall is left out. So does the wait of what was still open, in `tail`."""
    timed, everything = in_turn(windows), in_turn([*windows, tail])
    waits_s = np.array(everything.latencies_s + everything.abandoned_s, np.float64)
    if not load.rate_per_s and waits_s.size:
        waits_s = with_omitted(waits_s)
    answers_s = np.array(timed.latencies_s)
    good = answers_s.size if limit_ms is None else int((answers_s <= limit_ms / 1e3).sum())
    result = Result(
        concurrency=None if load.rate_per_s else load.concurrency,
        rate_per_s=load.rate_per_s,
        duration_s=timed.duration_s,
        answers=answers_s.size,
        failures=everything.errors.total(),
        throughput_per_s=answers_s.size / timed.duration_s,
        goodput_per_s=good / timed.duration_s,
        latency_ms=_latencies(waits_s),
        uncorrected_latency_ms=_latencies(np.array(everything.service_s, np.float64)),
        first_response_ms=_latencies(np.array(everything.first_s, np.float64)),
        responses_per_s=timed.responses / timed.duration_s if timed.responses else None,
        is_steady=steady,
        generator_cpu_share=timed.busy_s / timed.duration_s,
        errors=dict(everything.errors.most_common()),
    )
    result.warnings = _warnings(result, timed, load)
    return result


def _latencies(times_s: Array) -> Latencies | None:
    if not times_s.size:
        return None
    ranked = np.percentile(times_s * 1e3, [50, 90, 95, 99, 99.9, 100], method="inverted_cdf")
    return Latencies(float(times_s.mean() * 1e3), *ranked.tolist())


def _warnings(result: Result, timed: Window, load: Load) -> list[str]:
    warnings = [f"{count:,} requests failed: {message}" for message, count in list(result.errors.items())[:3]]
    late_ms = timed.late_s / max(1, timed.due) * 1e3
    if result.generator_cpu_share > _BUSY_SHARE:
        warnings.append(
            f"the load generator is the bottleneck, at {result.generator_cpu_share:.0%} of a core; raise --processes"
        )
    elif result.latency_ms and late_ms > max(0.5, 0.1 * result.latency_ms.mean):
        warnings.append(
            f"the load generator is a bottleneck: it sent {late_ms:.1f} ms late on average, which the latencies "
            "include; give it a core of its own"
        )
    if _falls_behind(timed, load):
        warnings.append("answers do not keep up with this rate, so latency grows for as long as the load lasts")
    elif not result.is_steady:
        warnings.append("the figures did not settle; raise --warm-up or --duration, or use a quieter machine")
    if result.answers < _FEW_ANSWERS:
        warnings.append(f"fewer than {_FEW_ANSWERS} answers give no true 99th percentile; raise --duration")
    return warnings
