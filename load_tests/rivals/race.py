"""Finds each server's best set-up, measures them in turns, and judges the goal."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path

from load_tests.calls import checked_call
from load_tests.h2load import Measurement, measure
from load_tests.models import ADD_SUB
from load_tests.report import print_table, progress, verdict
from load_tests.rivals.contenders import CONTENDERS, Contender, Setup, entrances
from load_tests.servers import BenchmarkError, Server
from trimaran.host.cpus import usable_cpus

IN_FLIGHT = 64
JSON_GOAL = 1.5  # times the better of Triton and mosec

Entry = tuple[Contender, str]  # and a protocol
Results = dict[Entry, list[Measurement]]


def best_setups(contender: Contender, duration_s: float) -> dict[Entry, Setup]:
    """For each protocol: doubles the workers for as long as that raises throughput, and tries each batch size."""
    rates: dict[Setup, dict[str, float]] = {}

    def rate(setup: Setup, protocol: str) -> float:
        if setup not in rates:
            with contender.serving(setup) as server:
                runs = {each: _turn(server, (contender, each), setup, duration_s) for each in contender.protocols}
            rates[setup] = {each: run.requests_per_s for each, run in runs.items()}
        return rates[setup][protocol]

    def best_with(workers: int, protocol: str) -> Setup:
        return max((Setup(workers, size) for size in contender.batch_sizes), key=lambda setup: rate(setup, protocol))

    def search(protocol: str) -> Setup:
        tried = [best_with(workers, protocol) for workers in range(contender.fewest_workers, 2)]
        while (workers := 2 * tried[-1].workers) <= contender.most_workers_per_cpu * usable_cpus():
            tried.append(best_with(workers, protocol))
            if rate(tried[-1], protocol) <= rate(tried[-2], protocol):
                break
        return max(tried, key=lambda setup: rate(setup, protocol))

    progress(f"Finding the best set-up of {contender.title}")
    return {(contender, protocol): search(protocol) for protocol in contender.protocols}


def race(setups: dict[Entry, Setup], rounds: int, duration_s: float) -> tuple[Results, float]:
    """All servers stay up, so that turns are close together. Also returns how many cores they use when all are idle."""
    results: Results = defaultdict(list)
    with ExitStack() as running:
        distinct = dict.fromkeys((contender, setup) for (contender, _), setup in setups.items())
        servers = {(contender, setup): running.enter_context(contender.serving(setup)) for contender, setup in distinct}
        for round_number in range(rounds):
            progress(f"Round {round_number + 1} of {rounds}")
            for entry in sorted(setups, key=lambda entry: entry[1])[:: -1 if round_number % 2 else 1]:
                results[entry].append(_turn(servers[entry[0], setups[entry]], entry, setups[entry], duration_s))
        cpu_before_s = sum(server.cpu_s() for server in servers.values())
        time.sleep(duration_s)
        return results, (sum(server.cpu_s() for server in servers.values()) - cpu_before_s) / duration_s


def print_results(setups: dict[Entry, Setup], results: Results, idle_cores: float, duration_s: float) -> None:
    ours = CONTENDERS["trimaran"]
    medians = {entry: _median(runs) for entry, runs in results.items()}

    def ratio(entry: Entry) -> float:
        return medians[ours, entry[1]].requests_per_s / medians[entry].requests_per_s

    rows = []
    for entry in sorted(results, key=lambda entry: (entry[1] != "json", ratio(entry))):
        contender, protocol = entry
        pairs = zip(results[ours, protocol], results[entry], strict=True)
        ratios = [a.requests_per_s / b.requests_per_s for a, b in pairs]
        lead = "" if contender is ours else f"{ratio(entry):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        figures = [f"{figure:,.0f}" for figure in astuple(medians[entry])]
        rows.append([protocol, contender.title, lead, *figures, str(setups[entry])])
    print(
        f"\nadd_sub, {IN_FLIGHT} in flight: medians of {len(results[ours, 'json'])} rounds of {duration_s:g} s, on "
        f"{usable_cpus()} CPUs shared with the load generator and the idle servers ({idle_cores:.0%} of a core)"
    )
    titles = ["Protocol", "Server", "Trimaran's ratio (range)", "Requests/s", "CPU µs/request", "p50 µs", "p99 µs"]
    print_table([*titles, "Set-up"], rows)

    judged = [(CONTENDERS[name], "json") for name in ("triton", "mosec")]
    if all(entry in results for entry in judged):
        better = min(judged, key=ratio)
        outcome = verdict(f"Goal {JSON_GOAL}", ratio(better) >= JSON_GOAL)
        print(f"\nJSON: {ratio(better):.2f} times {better[0].title}, the better of Triton and mosec. {outcome}")


def _turn(server: Server, entry: Entry, setup: Setup, duration_s: float) -> Measurement:
    contender, protocol = entry
    (question,) = ADD_SUB.questions(Path())
    name = f"  {contender.title}, {protocol}, {setup}"
    try:
        calls = [checked_call(each, protocol, ADD_SUB.name, question) for each in entrances(server)]
        result = measure(server, ADD_SUB.name, calls, IN_FLIGHT, duration_s)
    except BenchmarkError:
        progress(f"{name}: FAILED")  # the error itself is passed through every server that is up
        raise
    progress(f"{name}: {result.requests_per_s:,.0f}/s")
    return result


def _median(runs: list[Measurement]) -> Measurement:
    return Measurement(*map(statistics.median, zip(*map(astuple, runs), strict=True)))
