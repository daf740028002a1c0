"""Measures the same models with `trimaran bench` and with perf_analyzer, in turns, and prints how far they differ.

The two spend different amounts of CPU on a request, so the server gets half of the cores to itself. Otherwise the
lighter tool would leave it more, and they would be measuring different servers.
Exits non-zero if either fails. A missed goal is only reported, since timings vary.
"""

import argparse
import csv
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from load_tests.analyzer import bench, run
from load_tests.models import ADD_SUB, SIMULATED, write_library, write_repository
from load_tests.report import print_table, progress, verdict
from load_tests.servers import HOST, PEERS_BIN, BenchmarkError, Server, serving, trimaran_command, triton_command

GOAL = 0.1
LOADS = {SIMULATED: (1, 32), ADD_SUB: (1, 16)}  # in flight
FIGURES = ("Requests/s", "p50 µs", "p99 µs")

Figures = tuple[float, float, float]


def with_bench(model: str, url: str, protocol: str, in_flight: int, duration_s: float) -> Figures:
    """perf_analyzer times each request from when it is sent, so its percentiles match the uncorrected ones."""
    flags = [f"--protocol={protocol}", f"--concurrency={in_flight}", f"--max-duration={duration_s}"]
    (result,) = bench(model, url, duration_s, *flags)
    latency_ms = result["uncorrected_latency_ms"]
    return result["throughput_per_s"], 1000 * latency_ms["p50"], 1000 * latency_ms["p99"]


def with_perf_analyzer(model: str, url: str, protocol: str, in_flight: int, duration_s: float) -> Figures:
    """Its figures cover three windows, each a fifth longer than the interval."""
    with tempfile.NamedTemporaryFile("r") as table:
        flags = [f"--concurrency-range={in_flight}", f"--measurement-interval={round(duration_s * 1000 / 3.6)}"]
        flags += ["--stability-percentage=999", "--warmup-request-count=100"]
        run(PEERS_BIN / "perf_analyzer", "-m", model, "-u", url, "-i", protocol, "-f", table.name, *flags)
        (row,) = csv.DictReader(table)
    return float(row["Inferences/Second"]), float(row["p50 latency"]), float(row["p99 latency"])


def compare(model: str, url: str, protocol: str, in_flight: int, arguments: argparse.Namespace) -> list[str]:
    title = f"{model}, {protocol}, {in_flight} in flight"
    progress(title)
    rounds: dict[object, list[Figures]] = {with_bench: [], with_perf_analyzer: []}
    for number in range(arguments.rounds):
        for tool in (with_bench, with_perf_analyzer)[:: -1 if number % 2 else 1]:
            rounds[tool].append(tool(model, url, protocol, in_flight, arguments.duration))
    ours, theirs = ([statistics.median(values) for values in zip(*runs, strict=True)] for runs in rounds.values())
    pairs = list(zip(ours, theirs, strict=True))
    agrees = all(abs(a / b - 1) <= GOAL for a, b in pairs)
    spreads = [max(values) / min(values) - 1 for values in zip(*rounds[with_perf_analyzer], strict=True)]
    figures = [f"{a:,.0f} / {b:,.0f} ({a / b - 1:+.0%})" for a, b in pairs]
    return [title, *figures, verdict(f"{GOAL:.0%}", agrees), ", ".join(f"{each:.0%}" for each in spreads)]


@contextmanager
def serving_apart(command: list[str], repository: Path) -> Iterator[Server]:
    """A process inherits its cores, so the server gets some, and the tools that start later get the others."""
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    os.sched_setaffinity(0, cores[half:])
    with serving(command, repository) as server:
        os.sched_setaffinity(0, cores[:half] or cores)
        yield server


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.agreement", description=__doc__)
    parser.add_argument("--server", choices=("triton", "trimaran"), default="triton", help="default: %(default)s")
    parser.add_argument("--duration", type=float, default=3, metavar="SECONDS", help="of a run (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    if not (arguments.duration > 0 and arguments.rounds > 0):
        parser.error("--duration and --rounds must be positive")
    if not (PEERS_BIN / "perf_analyzer").exists():
        parser.error(f"perf_analyzer is missing from {PEERS_BIN}; run scripts/install-peers triton perf_analyzer")

    is_triton = arguments.server == "triton"
    with tempfile.TemporaryDirectory() as library, tempfile.TemporaryDirectory() as repository:
        try:
            write_library(Path(library), set(LOADS))
            for model in LOADS:
                write_repository(Path(library), Path(repository), model, 1, for_triton=is_triton)
            command = triton_command() if is_triton else trimaran_command("process")
            with serving_apart(command, Path(repository)) as server:
                rows = [
                    compare(model.name, f"{HOST}:{server.ports[protocol]}", protocol, in_flight, arguments)
                    for model, loads in LOADS.items()
                    for protocol, in_flight in product(("http", "grpc"), loads)
                ]
        except BenchmarkError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    print(f"\nbench / perf_analyzer on {arguments.server}: medians of {arguments.rounds} x {arguments.duration:g} s")
    print_table(["Workload", *FIGURES, "Goal", "perf_analyzer's spread between rounds"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
