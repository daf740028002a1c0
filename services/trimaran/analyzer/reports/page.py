"""A report as one HTML page, which has no script and fetches nothing."""

import math
from html import escape
from importlib.resources import files

from msgspec.structs import astuple

from trimaran.analyzer.reports import plots
from trimaran.analyzer.reports.text import MIB, columns, latency, number
from trimaran.analyzer.results import Report, Result, Trial

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_PHASES = {"Queue": "orange", "Input": "sky", "Model": "blue", "Output": "green", "Network and the rest": "grey"}
_CORRECTION = (
    "Percentiles count the requests that a stall held back. "
    "Raw p99 does not: it is the time from sending to the answer."
)


def to_html(report: Report) -> str:
    """The report has at least one result."""
    shown = _shown(report)
    sections = {
        "Changes": _diff(report.diff),
        "Latency against throughput": _latency_plot(report),
        "Trials, each at its best load" if report.trials else "Results": _table(report) + _warnings(shown),
        "Time per phase": _phase_plot(shown),
        "Memory": _memory_plot(shown),
    }
    facts = [f"trimaran {report.command}", report.server, report.protocol, report.started.replace("T", " ")]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(report.model)}: trimaran {report.command}</title>
<style>{files(__package__).joinpath("page.css").read_text(encoding="utf-8")}</style>
<h1>{escape(report.model)}</h1>
<p class="faint">{escape(" · ".join(filter(None, facts)))}</p>
{"" if report.is_complete else '<p class="notice">This run has not finished. These are its results so far.</p>'}
{_cards(report)}
{f"<p>{escape(report.verdict)}</p>" if report.verdict else ""}
{"".join(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body)}
</html>
"""


def _shown(report: Report) -> list[tuple[str, Result]]:
    if report.trials:
        return [(f"Trial {trial.number}", trial.best) for trial in report.trials if trial.best]
    return [(result.load, result) for result in report.results]


def _best(report: Report) -> Result | None:
    if report.trials:
        return report.trials[report.best_trial - 1].best if report.best_trial else None
    limit_ms = report.latency_limit_ms or math.inf
    timely = [result for result in report.results if result.latency_ms and result.latency_ms.p99 <= limit_ms]
    return max(timely or report.results, key=lambda result: result.goodput_per_s)


def _cards(report: Report) -> str:
    if not (best := _best(report)):
        return ""
    within = f"within {report.latency_limit_ms:g} ms" if report.latency_limit_ms else "at most"
    cards = {
        f"answers {within}": f"{number(best.goodput_per_s)}/s",
        "the load that gave it": best.load,
        "median latency there": f"{number(latency(best.latency_ms, 'p50'))} ms",
        "p99 latency there": f"{number(latency(best.latency_ms, 'p99'))} ms",
    }
    return f'<div class="cards">{"".join(f"<div><b>{value}</b>{name}</div>" for name, value in cards.items())}</div>'


def _diff(diff: str) -> str:
    lines = []
    for line in diff.split("\n")[:-1]:
        tag = "" if line.startswith(("+++ ", "--- ")) else {"+": "ins", "-": "del"}.get(line[:1], "")
        lines.append(f"<{tag}>{escape(line)}</{tag}>" if tag else f"{escape(line)}\n")
    return f"<pre>{''.join(lines)}</pre>" if lines else ""


def _latency_plot(report: Report) -> str:
    if report.trials:
        curves = [_trial_curve(report, trial) for trial in report.trials]
        curves.sort(key=lambda curve: curve.colour != "grey")
        title = f"{report.percentile} latency, ms"
    else:
        curves = [
            plots.Curve(name, colour, _points(report.results, name, is_labelled=name == "p99"))
            for name, colour in (("p50", "sky"), ("p90", "blue"), ("p99", "red"))
        ]
        title = "Latency, ms"
    if not any(curve.points for curve in curves):
        return ""
    loads = "the rate offered" if report.results[0].rate_per_s else "the requests in flight"
    plot = plots.curves(curves, "Answers a second", title, report.latency_limit_ms)
    return f'{plot}<p class="faint">The number at a point is {loads}.</p>'


def _trial_curve(report: Report, trial: Trial) -> plots.Curve:
    name, colour = "Other trials", "grey"
    if trial is [each for each in report.trials if each.settings == report.trials[0].settings][-1]:
        name, colour = "Current settings", "red"
    elif trial.number == report.best_trial:
        name, colour = "Best settings", "green"
    results = [result for result in report.results if result.trial == trial.number]
    hint = f"Trial {trial.number} ({trial.settings}), "
    return plots.Curve(name, colour, _points(results, report.percentile, hint, is_labelled=colour != "grey"))


def _points(results: list[Result], percentile: str, hint: str = "", *, is_labelled: bool) -> list[plots.Point]:
    points = []
    for result in sorted(results, key=lambda result: result.rate_per_s or result.concurrency or 0):
        if latency_ms := latency(result.latency_ms, percentile):
            figures = f"{number(result.throughput_per_s)}/s, {percentile} {number(latency_ms)} ms"
            label = f"{result.rate_per_s or result.concurrency:,g}" if is_labelled else ""
            points.append(plots.Point(result.throughput_per_s, latency_ms, f"{hint}{result.load}: {figures}", label))
    return points


def _table(report: Report) -> str:
    chosen, best = columns(report), _best(report)
    rows: list[tuple[str, Result | None]] = [(result.load, result) for result in report.results]
    if report.trials:
        chosen = [("In flight", lambda result: result.concurrency), *chosen[1:3], *chosen[4:]]
        rows = [
            (f"<b>Trial {trial.number}</b>: {trial.settings}<small>{escape(trial.fault)}</small>", trial.best)
            for trial in report.trials
        ]
    lines = [f"<tr><th>{'Settings' if report.trials else 'Load'}{''.join(f'<th>{title}' for title, _ in chosen)}"]
    for label, result in rows:
        cells = "".join(f"<td>{number(read(result) if result else None)}" for _, read in chosen)
        lines.append(f'<tr class="{"best" if result and result is best else ""}"><td>{label}{cells}')
    return f'<div class="scroll"><table>{"".join(lines)}</table></div><p class="faint">{_CORRECTION}</p>'


def _warnings(shown: list[tuple[str, Result]]) -> str:
    labels: dict[str, list[str]] = {}
    for label, result in shown:
        for warning in result.warnings:
            labels.setdefault(warning, []).append(label)
    items = "".join(f"<li><b>{', '.join(each)}:</b> {escape(warning)}" for warning, each in labels.items())
    return f'<ul class="notice">{items}</ul>' if items else ""


def _phase_plot(shown: list[tuple[str, Result]]) -> str:
    rows = [(label, astuple(result.phases_ms)) for label, result in shown if result.phases_ms]
    if not rows:
        return '<p class="faint">This server gives no statistics.</p>'
    return plots.bars(rows, _PHASES, "Mean time of a request, ms")


def _memory_plot(shown: list[tuple[str, Result]]) -> str:
    known = [(label, result.memory) for label, result in shown if result.memory]
    if not known:
        return '<p class="faint">Give the server\'s metrics address with --metrics-url to see its memory.</p>'
    layers = {"Host": "blue", "GPU": "green"} if any(memory.gpu_bytes for _, memory in known) else {"Host": "blue"}
    rows = [(label, [memory.host_bytes / MIB, memory.gpu_bytes / MIB][: len(layers)]) for label, memory in known]
    whose = "Held by the model's instances" if known[0][1].scope == "model" else "In use on the whole machine"
    return plots.bars(rows, layers, f"{whose}, MiB")
