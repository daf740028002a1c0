"""Repeats calls with h2load, which is native and so leaves most of the machine to the server."""

import math
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from load_tests.calls import Call
from load_tests.servers import PEERS_BIN, BenchmarkError, Server
from trimaran.model.tensor import Array

_GRPC_CONNECTIONS = 4  # gRPC clients share a few connections among their calls
_SILENCE_LIMIT_S = 60


@dataclass(frozen=True)
class Measurement:
    requests_per_s: float
    cpu_us_per_request: float  # of the server's whole process tree
    p50_us: float
    p99_us: float


def measure(server: Server, model: str, calls: list[Call], in_flight: int, duration_s: float) -> Measurement:
    """Warm up, then time a run of about `duration_s`.

    A run is a count of requests, not a time, so that none is cut off and every one can be accounted for.
    """
    requests = 2 * in_flight
    while True:
        rate = run(server, model, calls, in_flight, requests).requests_per_s
        if requests / rate >= duration_s / 8:
            return run(server, model, calls, in_flight, math.ceil(rate * duration_s))
        requests = max(2 * requests, math.ceil(rate * duration_s / 5))


def run(server: Server, model: str, calls: list[Call], in_flight: int, at_least_requests: int) -> Measurement:
    """The calls take equal shares of the requests, and of those in flight. With one in flight, they take turns."""
    turns = [[call] for call in calls] if in_flight == 1 else [calls]
    requests = len(turns) * in_flight * math.ceil(at_least_requests / len(turns) / in_flight)
    counts_before, cpu_before_s = _settled_counts(server, model), server.cpu_s()
    logs = [_send(turn, in_flight, requests // len(turns)) for turn in turns]
    cpu_s = server.cpu_s() - cpu_before_s
    if server.has_statistics:
        _check_statistics(server, model, (counts_before[0] + requests, counts_before[1]))
    elapsed_s = sum((start_us + latency_us).max() - start_us.min() for start_us, latency_us in logs) / 1e6
    p50_us, p99_us = np.percentile(np.concatenate([latency_us for _, latency_us in logs]), [50, 99])
    return Measurement(requests / elapsed_s, cpu_s * 1e6 / requests, p50_us, p99_us)


def _send(calls: list[Call], in_flight: int, requests: int) -> tuple[Array, Array]:
    """Each request's start and latency, in µs. h2load sends only one body, so each distinct call gets a process."""
    distinct = [call for index, call in enumerate(calls) if call not in calls[:index]]
    shares = [Fraction(calls.count(call), len(calls)) for call in distinct]
    if in_flight % len(calls):
        raise BenchmarkError(f"{len(calls)} calls cannot take equal shares of {in_flight} requests in flight")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        logs = [Path(scratch, f"{index}.log") for index in range(len(distinct))]
        processes = []
        for call, share, log in zip(distinct, shares, logs, strict=True):
            processes.append(running.enter_context(_start(call, share, in_flight, requests, log)))
            running.callback(processes[-1].kill)
        reports = [process.communicate()[0] for process in processes]
        for call, share, report in zip(distinct, shares, reports, strict=True):
            _check_report(report, int(share * requests), call.answer_bytes)
        start_us, _, latency_us = np.concatenate([np.loadtxt(log, np.int64, ndmin=2) for log in logs]).T
    return start_us, latency_us


def _start(call: Call, share: Fraction, all_in_flight: int, all_requests: int, log: Path) -> subprocess.Popen[str]:
    body = log.with_suffix(".body")
    body.write_bytes(call.body)
    in_flight, requests = int(share * all_in_flight), int(share * all_requests)
    grpc_connections = math.gcd(in_flight, math.ceil(share * _GRPC_CONNECTIONS))
    connections = call.connections or (grpc_connections if call.is_grpc else in_flight)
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
