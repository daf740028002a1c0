"""`embed` served at saturation, against its tokenizer, ONNX Runtime and pooling in a loop at their best batch size.

Both sides try one process with every CPU, and one process for each CPU. The best of each side is judged.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import uvloop

from load_tests.client import Exchange
from load_tests.models import EMBED, sentences, write_library, write_repository
from load_tests.report import print_table, progress, verdict
from load_tests.resnet import own_process
from load_tests.resnet_throughput import GOAL, served_per_s
from load_tests.servers import BenchmarkError, serving, trimaran_command
from trimaran.host.cpus import usable_cpus

_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_IN_FLIGHT = 128


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m load_tests.embed_throughput", description=__doc__)
    parser.add_argument("--launcher", choices=("ray", "process"), default="ray")
    parser.add_argument("--seconds", type=float, default=5, help="of each run; a batch size is tried for 30%% of it")
    parser.add_argument("--runs", type=int, default=3, help="of each side, taking turns")
    arguments = parser.parse_args()

    cpus = usable_cpus()
    with tempfile.TemporaryDirectory() as library:
        write_library(Path(library), {EMBED})
        results = {count: _compare(Path(library), count, cpus // count, arguments) for count in sorted({1, cpus})}
    rows = [
        [str(count), str(batch_rows), f"{looped:,.0f}", f"{served:,.0f}"]
        for count, (batch_rows, looped, served) in results.items()
    ]
    print(f"\nMiniLM, sentences/s on {cpus} CPUs shared with the load generator: medians of {arguments.runs} runs")
    print_table(["Processes", "The loop's batch", "In a loop", "Served"], rows)
    share = max(each[2] for each in results.values()) / max(each[1] for each in results.values())
    print(f"\nThe best served is {share:.1%} of the best loop. {verdict(f'At least {GOAL:.0%}', share >= GOAL)}")
    return 0


def _compare(library: Path, processes: int, threads: int, arguments: argparse.Namespace) -> tuple[int, float, float]:
    """The loop's best batch size, its rate, and the served rate."""
    with ExitStack() as stack:
        loops = [stack.enter_context(own_process()) for _ in range(processes)]

        def looped_per_s(batch_rows: int, duration_s: float) -> float:
            runs = [loop.submit(_sentences_per_s, library, threads, batch_rows, duration_s) for loop in loops]
            return sum(run.result() for run in runs)

        looped_per_s(1, 0.1)  # so that every process has loaded before any is timed
        tried = {rows: looped_per_s(rows, 0.3 * arguments.seconds) for rows in _BATCH_SIZES}
        best_rows = max(tried, key=tried.__getitem__)
        repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_repository(library, repository, EMBED, processes, for_triton=False)
        server = stack.enter_context(serving(trimaran_command(arguments.launcher), repository))
        exchanges = [Exchange.of(EMBED.name, question) for question in EMBED.questions(library)]
        uvloop.run(served_per_s(server, exchanges, 2 * _IN_FLIGHT, _IN_FLIGHT))
        looped, served = [], []
        for _ in range(arguments.runs):
            looped.append(looped_per_s(best_rows, arguments.seconds))
            requests = max(_IN_FLIGHT, round(tried[best_rows] * arguments.seconds))
            served.append(uvloop.run(served_per_s(server, exchanges, requests, _IN_FLIGHT)))
            progress(f"  {processes} x {threads} threads: loop {looped[-1]:.0f}/s, served {served[-1]:.0f}/s")
    return best_rows, median(looped), median(served)


@cache
def _load(library: Path, threads: int) -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # noqa: PLC0415 (it reads the variable above on import)
    from tokenizers import Tokenizer  # noqa: PLC0415

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(library / "embed_encoder/1/model.onnx", options)
    tokenizer = Tokenizer.from_file(str(library / "embed_tokenizer/1/tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer, session


def _sentences_per_s(library: Path, threads: int, batch_rows: int, duration_s: float) -> float:
    """The server batches sentences of similar length, so the loop sorts as many as the server has in hand."""
    tokenizer, session = _load(library, threads)
    texts, done, started = cycle(sentences()), 0, time.monotonic()
    while (elapsed_s := time.monotonic() - started) < duration_s:
        rows = sorted((tokenizer.encode(text).ids for text in islice(texts, _IN_FLIGHT)), key=len)
        for start in range(0, len(rows), batch_rows):
            _embed(session, rows[start : start + batch_rows])
        done += len(rows)
    return done / elapsed_s


def _embed(session: Any, rows: list[list[int]]) -> None:
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
    sums = (states * mask[:, :, None]).sum(axis=1)
    sums /= np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
