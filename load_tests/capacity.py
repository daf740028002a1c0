"""What one gateway and one scheduler can carry, and how much memory each process takes.

Each has one thread, so its capacity is one core divided by its CPU time for a request. That is measured for each
process on its own, and therefore holds even where they all share a few cores with the load generator.
"""

import argparse
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from load_tests import h2load
from load_tests.calls import checked_call
from load_tests.models import ADD_SUB, IMAGE, Model, write_library, write_repository
from load_tests.report import print_table, progress
from load_tests.servers import Server, serving, trimaran_command

_ON_THE_PATH = ("gateway", "scheduler", "worker")
_PARTS = (*_ON_THE_PATH, "control", "supervisor")
_IN_FLIGHT = (64, 256)  # two, so that the memory for each byte in flight follows
_SAMPLE_INTERVAL_S = 0.1
_MIB = 2**20


@dataclass(frozen=True)
class Run:
    protocol: str
    request_bytes: int
    in_flight: int
    cpu_us: dict[str, float]  # for each request, by part
    idle_bytes: Counter[str]
    peak_bytes: Counter[str]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m load_tests.capacity", description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="of each timed run")
    parser.add_argument("--protocols", nargs="+", choices=("grpc", "http"), default=("grpc", "http"))
    arguments = parser.parse_args()

    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "library")
        write_library(library, {ADD_SUB, IMAGE})
        for model in (ADD_SUB, IMAGE):
            write_repository(library, repository := Path(scratch, model.name), model, 1, for_triton=False)
            for protocol in arguments.protocols:
                progress(f"{model.name} over {protocol}")
                with serving([*trimaran_command("process"), "--gateways=1", "--schedulers=1"], repository) as server:
                    runs += _measure(server, model, library, protocol, arguments.seconds)
    _print_capacity([run for run in runs if run.in_flight == _IN_FLIGHT[0]])
    _print_memory(runs)


def _measure(server: Server, model: Model, library: Path, protocol: str, duration_s: float) -> list[Run]:
    call = checked_call(server, protocol, model.name, model.questions(library)[0])
    parts = {process: _part_of(process) for process in server.tree()}

    def by_part(read: Callable[[psutil.Process], int]) -> Counter[str]:
        found: Counter[str] = Counter()
        for process, part in parts.items():
            with suppress(psutil.NoSuchProcess):
                found[part] += read(process)
        return found

    def cpu_us() -> Counter[str]:
        return by_part(lambda process: round(1e6 * sum(process.cpu_times()[:2])))

    def resident_bytes() -> Counter[str]:
        return by_part(lambda process: process.memory_info().rss)

    runs, idle_bytes = [], resident_bytes()
    for in_flight in _IN_FLIGHT:
        before_us, before_requests = cpu_us(), server.request_counts(model.name)[0]
        with _Peak(resident_bytes) as peak:
            h2load.measure(server, model.name, [call], in_flight, duration_s)
        used_us, requests = cpu_us() - before_us, server.request_counts(model.name)[0] - before_requests
        each_us = {part: used_us[part] / requests for part in _ON_THE_PATH}
        runs.append(Run(protocol, len(call.body), in_flight, each_us, idle_bytes, peak.highest))
    return runs


def _part_of(process: psutil.Process) -> str:
    command = process.cmdline()
    if "trimaran.cli.server.service" in command:
        return command[-2]
    return "worker" if "trimaran.worker" in command else "supervisor"


class _Peak:
    """The highest of each reading, while it is open."""

    def __init__(self, read: Callable[[], Counter[str]]) -> None:
        self.highest = read()
        self._read = read
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "_Peak":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_over.wait(_SAMPLE_INTERVAL_S):
            self.highest |= self._read()


def _print_capacity(runs: list[Run]) -> None:
    limits = ("gateway", "scheduler")
    titles = [
        "Request",
        *(f"{part.title()} µs" for part in _ON_THE_PATH),
        *(f"Per {part}, requests/s" for part in limits),
    ]
    rows = [
        [
            _describe(run),
            *(f"{run.cpu_us[part]:,.0f}" for part in _ON_THE_PATH),
            *(f"{round(1e6 / run.cpu_us[part], -2):,.0f}" if run.cpu_us[part] else "-" for part in limits),
        ]
        for run in runs
    ]
    print_table(titles, rows)


def _print_memory(runs: list[Run]) -> None:
    rows = [["idle", "0", *(f"{runs[0].idle_bytes[part] / _MIB:.0f}" for part in _PARTS)]]
    for run in runs:
        load = [f"{run.in_flight} x {_describe(run)}", f"{run.in_flight * run.request_bytes / _MIB:.0f}"]
        rows.append([*load, *(f"{run.peak_bytes[part] / _MIB:.0f}" for part in _PARTS)])
    print_table(["Peak resident MiB", "In flight", *map(str.title, _PARTS)], rows)

    heaviest = [run for run in runs if run.request_bytes * run.in_flight >= 10 * _MIB]
    print("\nMemory above idle, for each byte in flight:")
    for part in _ON_THE_PATH:
        factors = (
            (run.peak_bytes[part] - run.idle_bytes[part]) / run.in_flight / run.request_bytes for run in heaviest
        )
        print(f"  {part}: {max(factors):.1f}")


def _describe(run: Run) -> str:
    size = f"{run.request_bytes / 1000:.0f} kB" if run.request_bytes >= 1000 else f"{run.request_bytes} B"
    return f"{size}, {'gRPC' if run.protocol == 'grpc' else 'HTTP'}"


if __name__ == "__main__":
    main()
