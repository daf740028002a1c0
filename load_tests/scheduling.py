"""Measures the scheduler: `latency_target_ms` against a tuned Triton, and the cost of a deep queue.

Parts: `day` is a day-shaped trace, `load` is goodput against load and writes the plot, and `depth` is the cost of a
request with 100 to 10,000 waiting. Exits non-zero if a server fails or gives a wrong answer. A missed goal is only
reported, since timings vary.
"""

import argparse
import gc
import resource
import sys
import tempfile
from pathlib import Path

from load_tests.depth import compare_depths
from load_tests.goodput import LOADS, SUBJECTS, Contest
from load_tests.models import write_library
from load_tests.plot import Chart, draw
from load_tests.servers import TRITON_ONNX, BenchmarkError

PARTS = ("day", "load", "depth")


def run(arguments: argparse.Namespace, library: Path) -> None:
    subjects = [SUBJECTS[name] for name in arguments.models] if {"day", "load"} & set(arguments.parts) else []
    write_library(library, {subject.model for subject in subjects})
    gc.freeze()  # a full collection would stall the arrivals
    charts = []
    for subject in subjects:
        contest = Contest(subject, library, arguments.launcher, arguments.duration)
        if "day" in arguments.parts:
            contest.compare_day()
        if "load" in arguments.parts:
            curves = contest.compare_loads()
            x_title = f"Offered load, times the capacity of {contest.capacity_per_s:,.0f}/s"
            charts.append(Chart(subject.title, x_title, f"Answers/s within {subject.target_ms} ms", LOADS, curves))
    if charts:
        arguments.plot.write_text(draw(charts))
        print(f"\nThe plot is in {arguments.plot}")
    if "depth" in arguments.parts:
        compare_depths(library, arguments.launcher, arguments.duration)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.scheduling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=SUBJECTS, help="default: both")
    parser.add_argument("--launcher", choices=("process", "ray"), default="process", help="default: %(default)s")
    parser.add_argument("--duration", type=float, default=2, metavar="SECONDS", help="of a phase (default: 2)")
    parser.add_argument("--plot", type=Path, default=Path("docs/reference/goodput.svg"), help="default: %(default)s")
    arguments = parser.parse_args()
    if not 0 < arguments.duration <= 10:
        parser.error("--duration must be above 0 and at most 10: a server with no timeout queues all that it is sent")
    if not arguments.plot.parent.is_dir():
        parser.error(f"there is no folder '{arguments.plot.parent}' for the plot")
    if not TRITON_ONNX.exists():
        parser.error(f"{TRITON_ONNX} is missing; run scripts/install-peers triton triton_onnx")

    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # each waiting request has a connection
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with tempfile.TemporaryDirectory() as library:
        try:
            run(arguments, Path(library))
        except BenchmarkError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
