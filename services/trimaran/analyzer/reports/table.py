"""A report as CSV: a row for each load, with the same columns in every run."""

import csv
import io
from typing import Any

from msgspec import Struct

from trimaran.analyzer.results import Latencies, Memory, Phases, Report, Result, Settings

_OF_THE_RUN = ("model", "server", "protocol", "latency_limit_ms")
_NESTED: dict[str, type[Struct]] = {
    "latency_ms": Latencies,
    "uncorrected_latency_ms": Latencies,
    "first_response_ms": Latencies,
    "phases_ms": Phases,
    "memory": Memory,
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def to_csv(report: Report) -> str:
    paths: list[tuple[str, ...]] = []
    for name in Result.__struct_fields__:
        paths += [(name, inner) for inner in _NESTED[name].__struct_fields__] if name in _NESTED else [(name,)]
    tuned = Settings.__struct_fields__ if report.command == "tune" else ()
    settings = {trial.number: trial.settings for trial in report.trials}

    text = io.StringIO()
    # All text is quoted, so that a spreadsheet that splits at semicolons or tabs starts no cell inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*_OF_THE_RUN, *tuned, *map(".".join, paths)])
    for result in report.results:
        values = [getattr(report, name) for name in _OF_THE_RUN]
        values += [getattr(settings[result.trial or 0], name) for name in tuned]
        values += [_look_up(result, path) for path in paths]
        writer.writerow(map(_cell, values))
    return text.getvalue()


def _look_up(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return value


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, list | tuple | dict):
        value = " | ".join(map(str, value))
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))):
        return f"'{value}"
    return value
