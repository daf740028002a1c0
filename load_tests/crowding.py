"""What many connections, or many loaded models, cost the small model's throughput. Trimaran is its own baseline."""

import argparse
import resource
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

from load_tests.calls import checked_call
from load_tests.h2load import measure
from load_tests.models import ADD_SUB
from load_tests.report import print_table, progress, verdict
from load_tests.servers import BenchmarkError, serving, trimaran_command
from trimaran.cli.commands.examples import write_examples

GOAL = 0.8
IN_FLIGHT, CONNECTIONS, MODELS = 64, 1000, 50
_BASELINE = f"{IN_FLIGHT} in flight"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.crowding", description=__doc__)
    parser.add_argument("--launcher", choices=("ray", "process"), default="ray")
    parser.add_argument("--duration", type=float, default=2, metavar="SECONDS", help="of a run")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        library, crowd = Path(scratch, "library"), Path(scratch, "crowd")
        write_examples(library)
        for name in (ADD_SUB.name, *(f"idle_{number}" for number in range(1, MODELS))):
            shutil.copytree(library / ADD_SUB.name, crowd / name)
        alone = shutil.copytree(library / ADD_SUB.name, Path(scratch, "alone", ADD_SUB.name)).parent
        (question,) = ADD_SUB.questions(library)
        command = trimaran_command(arguments.launcher)
        cases = {
            alone: [(_BASELINE, IN_FLIGHT, 0), (f"{CONNECTIONS:,} connections, all busy", CONNECTIONS, CONNECTIONS)],
            crowd: [(f"{MODELS} models loaded, one of them called", IN_FLIGHT, 0)],
        }
        for round_number in range(arguments.rounds):
            progress(f"Round {round_number + 1} of {arguments.rounds}")
            # One server at a time, or what the idle models cost would slow the baseline too, and so be hidden.
            for repository in list(cases)[:: -1 if round_number % 2 else 1]:
                with serving(command, repository) as server:
                    for protocol, (title, in_flight, connections) in product(("http", "grpc"), cases[repository]):
                        call = replace(checked_call(server, protocol, ADD_SUB.name, question), connections=connections)
                        result = measure(server, ADD_SUB.name, [call], in_flight, arguments.duration)
                        rates[protocol, title].append(result.requests_per_s)

    rows = []
    for (protocol, title), runs in sorted(rates.items(), key=lambda entry: entry[0][0]):
        share = median(runs) / median(rates[protocol, _BASELINE])
        judged = "" if title == _BASELINE else verdict(f"{GOAL:.0%}", share >= GOAL)
        rows.append([f"{protocol}, {title}", f"{median(runs):,.0f}", f"{share:.0%}", judged])
    print_table(["Case", "Requests/s", "Share", "Goal"], rows)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
