"""Runs the programs that build an environment."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from trimaran.model.errors import invalid

_TIMEOUT_S = 3600
_LINES_SHOWN = 6


def run_tool(command: Sequence[str | Path], folder: Path, failure: str) -> None:
    """Raises ServingError: `failure`, and the end of what the program said."""
    # With PYTHONPATH, pip would take the server's packages for installed ones.
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    try:
        outcome = subprocess.run(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise invalid(f"{failure}: it did not finish in {_TIMEOUT_S} s") from None
    if outcome.returncode:
        lines = (outcome.stderr or outcome.stdout).decode(errors="replace").strip().splitlines()
        raise invalid(f"{failure}: {' '.join(line.strip() for line in lines[-_LINES_SHOWN:])}")
