"""Runs the analyzer's commands as a user does."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from load_tests.servers import BenchmarkError

TRIMARAN = Path(sys.executable).with_name("trimaran")
_TIMEOUT_S = 1800


def run(program: Path, *words: str) -> str:
    """Returns its standard output."""
    done = subprocess.run([program, *words], capture_output=True, text=True, timeout=_TIMEOUT_S, check=False)
    if done.returncode:
        raise BenchmarkError(f"{program.name} failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
    return done.stdout


def bench(model: str, url: str, duration_s: float, *flags: str) -> list[dict[str, Any]]:
    """The result of each load."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        run(TRIMARAN, "bench", model, f"--url={url}", f"--duration={duration_s}", f"--json={report}", *flags)
        results: list[dict[str, Any]] = json.loads(report.read_text())["results"]
    if failed := [result["errors"] for result in results if result["failures"]]:
        raise BenchmarkError(f"requests failed: {failed[0]}")
    return results
