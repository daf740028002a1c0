"""Loads Trimaran, Triton, mosec, MLServer and Ray Serve in turns with the same small model, each at its best set-up.

Exits non-zero if a server fails or gives a wrong answer. A missed goal is only reported, since timings vary.
"""

import argparse
import sys

from load_tests.rivals.contenders import CONTENDERS, Setup
from load_tests.rivals.race import best_setups, print_results, race
from load_tests.servers import PEERS_BIN, BenchmarkError


def main() -> int:
    names = [name for name in CONTENDERS if name != "trimaran"]
    parser = argparse.ArgumentParser(prog="python -m load_tests.rivals", description=__doc__)
    parser.add_argument("--rivals", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument(
        "--duration", type=float, default=1.5, metavar="SECONDS", help="of a run (default: %(default)s)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--workers", type=int, choices=(1, 2, 4, 8), help="with batches of 32, instead of a search")
    arguments = parser.parse_args()
    if not (arguments.duration > 0 and arguments.rounds > 0):
        parser.error("--duration and --rounds must be positive")
    programs = {name: CONTENDERS[name].program for name in arguments.rivals} | {"h2load": "h2load"}
    if missing := [name for name, program in programs.items() if not (PEERS_BIN / program).exists()]:
        parser.error(f"not everything is in {PEERS_BIN}; run scripts/install-peers {' '.join(missing)}")

    setups = {}
    try:
        for contender in (CONTENDERS[name] for name in dict.fromkeys(["trimaran", *arguments.rivals])):
            if arguments.workers:
                setups |= {(contender, protocol): Setup(arguments.workers, 32) for protocol in contender.protocols}
            else:
                setups |= best_setups(contender, arguments.duration / 2)
        results, idle_cores = race(setups, arguments.rounds, arguments.duration)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print_results(setups, results, idle_cores, arguments.duration)
    return 0


if __name__ == "__main__":
    sys.exit(main())
