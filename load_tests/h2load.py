"""Repeats calls with h2load, which is native and so leaves most of the machine to the server."""

import math
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from load_tests.calls import Call
from load_tests.servers import PEERS_BIN, BenchmarkError, Server

_GRPC_CONNECTIONS = 4  # gRPC clients share a few connections among their calls
_SILENCE_LIMIT_S = 60


@dataclass(frozen=True)
class Measurement:
    requests_per_s: float
    cpu_us_per_request: float  # of the server's whole process tree
    p50_us: float
    p99_us: float


def measure(server: Server, model: str, calls: list[Call], in_flight: int, duration_s: float) -> Measurement:
    """Warm up, then time a run of about `duration_s`. The calls take equal shares of the requests in flight.

    A run is a count of requests, not a time, so that none is cut off and every one can be accounted for.
    """
    requests = 2 * in_flight
    while True:
        rate = _run(server, model, calls, in_flight, requests).requests_per_s
        if requests / rate >= duration_s / 8:
            return _run(server, model, calls, in_flight, math.ceil(rate * duration_s))
        requests = max(2 * requests, math.ceil(rate * duration_s / 5))


def _run(server: Server, model: str, calls: list[Call], in_flight: int, at_least_requests: int) -> Measurement:
    """h2load sends only one body, so each call gets a process. All send equally many, whichever is answered faster."""
    requests = in_flight * math.ceil(at_least_requests / in_flight)
    requests_each = requests // len(calls)
    counts_before, cpu_before_s = _settled_counts(server, model), server.cpu_s()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        logs = [Path(scratch, f"{index}.log") for index in range(len(calls))]
        processes = []
        for call, log in zip(calls, logs, strict=True):
            processes.append(running.enter_context(_start(call, in_flight // len(calls), requests_each, log)))
            running.callback(processes[-1].kill)
        reports = [process.communicate()[0] for process in processes]
        cpu_s = server.cpu_s() - cpu_before_s
        for call, report in zip(calls, reports, strict=True):
            _check_report(report, requests_each, call.answer_bytes)
        start_us, _, latency_us = np.concatenate([np.loadtxt(log, np.int64, ndmin=2) for log in logs]).T

    if server.has_statistics:
        _check_statistics(server, model, (counts_before[0] + requests, counts_before[1]))
    elapsed_s = ((start_us + latency_us).max() - start_us.min()) / 1e6
    p50_us, p99_us = np.percentile(latency_us, [50, 99])
    return Measurement(requests / elapsed_s, cpu_s * 1e6 / requests, p50_us, p99_us)


def _start(call: Call, in_flight: int, requests: int, log: Path) -> subprocess.Popen[str]:
    body = log.with_suffix(".body")
    body.write_bytes(call.body)
    connections = call.connections or (math.gcd(in_flight, _GRPC_CONNECTIONS) if call.is_grpc else in_flight)
    command = [
        shutil.which("h2load") or str(PEERS_BIN / "h2load"),
        f"--no-tls-proto={'h2c' if call.is_grpc else 'http/1.1'}",
        f"--requests={requests}",
        f"--clients={connections}",
        f"--max-concurrent-streams={in_flight // connections}",
        f"--connection-inactivity-timeout={_SILENCE_LIMIT_S}",
        f"--data={body}",
        f"--log-file={log}",
        *(f"--header={name}: {value}" for name, value in call.headers.items()),
        call.url,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _check_report(report: str, requests: int, answer_bytes: int) -> None:
    """A gRPC error has HTTP status 200, but no body, so the bytes give it away."""
    figures = re.search(r"(\d+) succeeded.*status codes: (\d+) 2xx.*\((\d+)\) data", report, re.DOTALL)
    if not figures or tuple(map(int, figures.groups())) != (requests, requests, requests * answer_bytes):
        raise BenchmarkError(f"expected {requests} answers of {answer_bytes} bytes each, but h2load reports:\n{report}")


def _settled_counts(server: Server, model: str) -> tuple[int, int]:
    time.sleep(0.1)  # as in `_check_statistics`
    return server.request_counts(model) if server.has_statistics else (0, 0)


def _check_statistics(server: Server, model: str, expected: tuple[int, int]) -> None:
    """A server may count a request just after answering it."""
    deadline = time.monotonic() + 5
    while (counts := server.request_counts(model)) != expected:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{model} should have {expected} successes and failures, but reports {counts}")
        time.sleep(0.05)
