"""Figures in words and columns, for the terminal and the page alike."""

from collections.abc import Callable

from trimaran.analyzer.results import Latencies, Report, Result, Trial

Column = tuple[str, Callable[[Result], float | None]]
MIB = 2**20
_LOAD_WIDTH = 18
_MIN_WIDTH = 7


def number(value: float | None) -> str:
    """To three significant digits, or to the unit."""
    if value is None:
        return "-"
    return (
        f"{value:,.0f}"
        if value >= 100 or not value or isinstance(value, int)
        else f"{value:.{1 if value >= 10 else 2}f}"
    )


def latency(latencies: Latencies | None, name: str) -> float | None:
    return getattr(latencies, name, None)


def columns(report: Report) -> list[Column]:
    """The first result says which figures there are."""
    first = report.results[0]
    chosen: list[Column] = [("Answers/s", lambda result: result.throughput_per_s)]
    if report.latency_limit_ms:
        chosen.append(("Goodput/s", lambda result: result.goodput_per_s))
    chosen += [
        ("p50 ms", lambda result: latency(result.latency_ms, "p50")),
        ("p90 ms", lambda result: latency(result.latency_ms, "p90")),
        ("p99 ms", lambda result: latency(result.latency_ms, "p99")),
        ("Raw p99", lambda result: latency(result.uncorrected_latency_ms, "p99")),
    ]
    if report.protocol == "grpc-stream":
        chosen.append(("First p50", lambda result: latency(result.first_response_ms, "p50")))
        chosen.append(("Responses/s", lambda result: result.responses_per_s))
    if first.phases_ms:
        chosen.append(("Queue ms", lambda result: result.phases_ms.queue if result.phases_ms else None))
        chosen.append(("Model ms", lambda result: result.phases_ms.compute_infer if result.phases_ms else None))
        chosen.append(("Batch", lambda result: result.mean_batch_size))
    if first.memory:
        chosen.append(("MiB", lambda result: result.memory.host_bytes / MIB if result.memory else None))
    return [*chosen, ("Failed", lambda result: result.failures)]


def heading(report: Report) -> str:
    return "Load".ljust(_LOAD_WIDTH) + "  ".join(title.rjust(_MIN_WIDTH) for title, _ in columns(report))


def result_line(report: Report, result: Result) -> str:
    cells = [number(read(result)).rjust(max(_MIN_WIDTH, len(title))) for title, read in columns(report)]
    return result.load.ljust(_LOAD_WIDTH) + "  ".join(cells)


def trial_line(trial: Trial, percentile: str) -> str:
    parts = []
    if best := trial.best:
        parts.append(f"{number(best.goodput_per_s)}/s at {best.load}")
        parts.append(f"{percentile} {number(latency(best.latency_ms, percentile))} ms")
        if best.memory:
            parts.append(f"{best.memory.host_bytes / MIB:,.0f} MiB")
    return f"Trial {trial.number} ({trial.settings}): {', '.join(filter(None, [*parts, trial.fault]))}"
