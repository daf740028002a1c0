"""Has `trimaran tune` correct a badly configured model, and `trimaran bench` measure it before and after.

The model simulates one GPU by sleeping, and sleeping instances would not compete as real ones do, so it gets only one.
Exits non-zero if a command fails. A missed goal is only reported, since timings vary.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from load_tests.analyzer import TRIMARAN, bench, run
from load_tests.report import print_table, progress, verdict
from load_tests.servers import HOST, BenchmarkError, serving, trimaran_command

EXAMPLE = Path(__file__).parent / "model_files/badly_configured"
GOAL = 2


def best_result(model: Path, limit_ms: float, duration_s: float) -> dict[str, Any]:
    """Of a whole sweep, so that the bad settings get their best load too."""
    with serving(trimaran_command("process"), model.parent) as server:
        flags = ["--concurrency=1:128", f"--latency-limit-ms={limit_ms}"]
        results = bench(model.name, f"{HOST}:{server.ports['http']}", duration_s, *flags)
    return max(results, key=lambda result: result["goodput_per_s"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.tuning", description=__doc__)
    parser.add_argument("--latency-limit-ms", type=float, default=50, metavar="MS", help="default: %(default)s")
    parser.add_argument("--duration", type=float, default=1.5, metavar="SECONDS", help="of a load (default: 1.5)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="keep the report of `tune`")
    arguments = parser.parse_args()
    limit_ms, duration_s = arguments.latency_limit_ms, arguments.duration

    flags = [f"--latency-limit-ms={limit_ms}", f"--duration={duration_s}", "--warm-up=0.3", "--max-instances=1"]
    flags += [f"--html={arguments.html}"] if arguments.html else []
    with tempfile.TemporaryDirectory() as repository:
        model = shutil.copytree(EXAMPLE, Path(repository, EXAMPLE.name))
        try:
            progress("Measuring the model as it is")
            before = best_result(model, limit_ms, duration_s)
            progress("Tuning it")
            print(run(TRIMARAN, "tune", str(model), "--write", *flags))
            progress("Measuring it again")
            after = best_result(model, limit_ms, duration_s)
        except BenchmarkError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1

    rows = [
        [title, f"{result['goodput_per_s']:,.0f}", str(result["concurrency"]), f"{result['latency_ms']['p99']:.1f}"]
        for title, result in (("Before", before), ("After", after))
    ]
    print_table(["Settings", f"Answers/s within {limit_ms:g} ms", "In flight", "p99 ms"], rows)
    ratio = after["goodput_per_s"] / max(before["goodput_per_s"], 1)
    print(f"\n{ratio:.1f} times the goodput. Goal {verdict(str(GOAL), ratio >= GOAL)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
