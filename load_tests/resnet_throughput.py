"""ResNet-50 on the CPU: served at saturation, against the same network called in a loop at its best batch size.

Both sides try one process with every CPU, and one process for each CPU. The best of each side is judged.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import uvloop

from load_tests import resnet
from load_tests.client import Exchange, connected
from load_tests.report import print_table, progress, verdict
from load_tests.servers import BenchmarkError, Server, serving, trimaran_command
from trimaran.host.cpus import usable_cpus
from trimaran.model.errors import ServingError

GOAL = 0.95
_TOLERANCE = 1e-3  # in a logit: kernels add up in another order for another batch size
_BATCHES_IN_FLIGHT = 3  # for each instance, so that a full one is always waiting


class Result(NamedTuple):
    processes: int
    threads: int
    batch_rows: int
    looped_per_s: list[float]
    served_per_s: list[float]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.resnet_throughput", description=__doc__)
    parser.add_argument("--launcher", choices=("ray", "process"), default="ray")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="those that the loop tries"
    )
    # A served run ends with one instance idle while another finishes, which weighs on a short one.
    parser.add_argument("--seconds", type=float, default=12, help="of each run; a batch size is tried for 40%% of it")
    parser.add_argument("--runs", type=int, default=3, help="of each side, taking turns")
    arguments = parser.parse_args()

    cpus = usable_cpus()
    with tempfile.TemporaryDirectory() as library:
        network = resnet.fetch_network(Path(library))
        results = [_compare(network, processes, cpus // processes, arguments) for processes in sorted({1, cpus})]

    def figure(runs: list[float]) -> str:
        return f"{median(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})"

    print(
        f"\nResNet-50, images/s on {cpus} CPUs shared with the load generator: median (range) of {arguments.runs} runs"
    )
    print_table(
        ["Processes", "Threads each", "Batch", "In a loop", "Served"],
        [[*map(str, each[:3]), figure(each.looped_per_s), figure(each.served_per_s)] for each in results],
    )
    share = max(median(each.served_per_s) for each in results) / max(median(each.looped_per_s) for each in results)
    print(f"\nThe best served is {share:.1%} of the best loop. {verdict(f'At least {GOAL:.0%}', share >= GOAL)}")
    return 0


def _compare(network: Path, processes: int, threads: int, arguments: argparse.Namespace) -> Result:
    with ExitStack() as stack:
        loops = [stack.enter_context(resnet.own_process()) for _ in range(processes)]

        def looped_per_s(batch_rows: int, duration_s: float) -> float:
            runs = [loop.submit(resnet.images_per_s, network, threads, batch_rows, duration_s) for loop in loops]
            return sum(run.result() for run in runs)

        exchanges = loops[0].submit(resnet.exchanges, network, _TOLERANCE).result()
        looped_per_s(1, 0.1)  # so that every process has loaded before any is timed
        tried = {rows: looped_per_s(rows, 0.4 * arguments.seconds) for rows in arguments.batch_sizes}
        progress(f"{processes} x {threads} threads: " + ", ".join(f"batch {n}: {v:.1f}/s" for n, v in tried.items()))
        result = Result(processes, threads, max(tried, key=tried.__getitem__), [], [])

        repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        group = f"count: {processes}, kind: KIND_CPU"
        resnet.write_repository(network, repository, group=group, batch_rows=result.batch_rows)
        server = stack.enter_context(serving(trimaran_command(arguments.launcher), repository))
        batch_for_all = processes * result.batch_rows
        in_flight = _BATCHES_IN_FLIGHT * batch_for_all
        requests = batch_for_all * max(1, round(tried[result.batch_rows] * arguments.seconds / batch_for_all))
        uvloop.run(served_per_s(server, exchanges, in_flight, in_flight))
        for _ in range(arguments.runs):
            result.looped_per_s.append(looped_per_s(result.batch_rows, arguments.seconds))
            result.served_per_s.append(uvloop.run(served_per_s(server, exchanges, requests, in_flight)))
            progress(f"  loop {result.looped_per_s[-1]:.1f}/s, served {result.served_per_s[-1]:.1f}/s")
    return result


async def served_per_s(server: Server, exchanges: Sequence[Exchange], requests: int, in_flight: int) -> float:
    """From the first request to the last answer. Each request holds one image."""
    unsent = islice(cycle(exchanges), requests)
    ends: list[float] = []
    async with connected(server.ports["http"], in_flight) as client:

        def send_next() -> None:
            if exchange := next(unsent, None):
                client.send(exchange, on_end)

        def on_end(answered: bool) -> None:
            if not answered:
                client.fault = client.fault or "a request was refused"
            ends.append(time.monotonic())
            send_next()

        started = time.monotonic()
        for _ in range(in_flight):
            send_next()
        await client.until(lambda: len(ends) == requests)
    return requests / (ends[-1] - started)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchmarkError, ServingError) as error:
        sys.exit(f"error: {error}")
