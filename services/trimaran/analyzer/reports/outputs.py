"""Saves a report in the forms that were asked for."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec

from trimaran.analyzer.files import check_writable, replace_files
from trimaran.analyzer.reports.page import to_html
from trimaran.analyzer.reports.table import to_csv
from trimaran.analyzer.results import Report
from trimaran.model.errors import invalid


def new_report(
    command: Literal["bench", "tune"], model: str, server: str, protocol: str, latency_limit_ms: float | None
) -> Report:
    return Report(
        command=command,
        model=model.encode(errors="backslashreplace").decode(),
        server=server,
        protocol=protocol,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        latency_limit_ms=latency_limit_ms,
    )


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    csv: Path | None = None
    html: Path | None = None

    def check(self, input_file: Path | None) -> None:
        paths = [path for path in (self.json, self.csv, self.html) if path]
        for path in paths:
            check_writable(path)
        named = [path.resolve() for path in (*paths, input_file) if path]
        if len(set(named)) < len(named):
            raise invalid("--input, --json, --csv and --html must each name a file of its own")

    def save(self, report: Report) -> None:
        """Earlier files stay until there is something to put in their place."""
        forms = [(self.json, _to_json), (self.csv, to_csv), (self.html, to_html)]
        if report.results:
            replace_files({path: form(report).encode(errors="backslashreplace") for path, form in forms if path})


def _to_json(report: Report) -> str:
    return msgspec.json.format(msgspec.json.encode(report)).decode() + "\n"
