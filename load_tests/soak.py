"""Sends `trimaran serve` mixed traffic with cancellations and reloads, and checks that no process grows.

python -m load_tests.soak [--requests 2000000] [--seed 1]

Every answer is checked, as in the chaos run. It exits with 1 if a request fails or a process is not level.
"""

import argparse
import asyncio
import gc
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil
import uvloop

from load_tests import levels
from load_tests.chaos import repository
from load_tests.chaos.checker import Findings
from load_tests.chaos.clients import GrpcClient, HttpClient, StreamClient
from load_tests.chaos.history import Model
from load_tests.chaos.summary import print_findings, print_full_batches
from load_tests.chaos.traffic import Caller, Traffic, large_callers, reload, until
from load_tests.report import print_table, progress, verdict
from tests.support.server import TRIMARAN, Server

_SAMPLES = 40  # with a reload before each
# The other models keep their workers, so that a leak in a worker has time to show.
_RELOADED = (Model.BATCHED, Model.ONCE)
_CANCEL_SHARE = 0.01
_BATCH_ROWS = 32  # the callers fill three or four batches for each instance


def _callers(server: Server) -> Iterator[Caller]:
    http, grpc, shared = server.http_url, server.grpc_url, StreamClient(server.grpc_url)
    for model, count in {Model.BATCHED: 192, Model.ONCE: 128, Model.ENSEMBLE: 32, Model.SEQUENCE: 32}.items():
        cancel_share = 0 if model is Model.SEQUENCE else _CANCEL_SHARE
        yield from (Caller(model, HttpClient(http), "gateway", cancel_share) for _ in range(count))
        yield Caller(model, GrpcClient(grpc), "gateway", _CANCEL_SHARE)
        yield Caller(model, shared, "gateway")
    yield from large_callers("gateway", http, grpc, _BATCH_ROWS, 10 * _CANCEL_SHARE)
    yield from (Caller(Model.STREAM, shared, "gateway") for _ in range(4))
    yield Caller(Model.STREAM, StreamClient(grpc), "gateway", _CANCEL_SHARE)


def _sample(server: Server) -> levels.Sample:
    """Memory is what is resident and backed by no file. Descriptors leave out callers' live connections, which vary."""
    sample, ports = {}, (server.http_port, server.grpc_port)
    for process in server.tree():
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            command, memory = process.cmdline(), process.memory_info()
            name = command[-2] if "trimaran.cli.server.service" in command else process.name()
            descriptors = {int(each.name) for each in Path(f"/proc/{process.pid}/fd").iterdir()}
            live = (each for each in process.net_connections("tcp") if each.status == psutil.CONN_ESTABLISHED)
            descriptors -= {each.fd for each in live if each.laddr.port in ports}
            sample[f"{name} {process.pid}"] = levels.Use(memory.rss - memory.shared, len(descriptors))
    return sample


async def _soak(server: Server, models: Path, requests: int, seed: int) -> tuple[Findings, list[levels.Sample]]:
    traffic, findings, samples = Traffic(_callers(server), seed, cancel_within_s=0.005), Findings(), []
    async with traffic.flowing():
        for number, model in zip(range(1, _SAMPLES + 1), cycle(_RELOADED)):
            await reload(models, model, server.http_url)
            while (sent := traffic.sent) < requests * number / _SAMPLES:
                await until(lambda sent=sent: traffic.sent > sent, lambda: "any answer")
                await asyncio.sleep(0.1)
                findings.add(traffic.take_ended(), (), {})
            samples.append(_sample(server))
            progress(f"{traffic.sent:,} requests, {sum(each.memory_bytes for each in samples[-1].values()) >> 20} MiB")
    findings.add(traffic.requests, (), {})
    return findings, samples


def _report(findings: Findings, samples: list[levels.Sample], journals: Path) -> bool:
    trends = levels.trends(samples)
    rows = [
        [name, *(f"{use.memory_bytes / 2**20:.1f}" for use in uses), *(str(use.descriptors) for use in uses)]
        for name, *uses in trends
    ]
    print_table(["Process", "MiB early", "MiB late", "Descriptors early", "Descriptors late"], rows)
    print_findings(findings)
    print_full_batches(journals, _BATCH_ROWS)
    runs = repository.count_runs(journals, (Model.ONCE, Model.SEQUENCE))
    early, late = levels.process_counts(samples)
    lasting = {trend.process.split()[0] for trend in trends}
    goals = {
        f"{findings.outcomes.total():,} requests end rightly through {len(samples)} reloads": not findings.violations,
        f"Each of the {len(runs):,} that ran and may not be replayed ran once": set(runs.values()) == {1},
        "No service restarts": lasting >= {"gateway", "control"},
        f"Processes do not pile up ({early}, then {late})": late <= early,
        "Every process is level": all(trend.is_level for trend in trends),
    }
    for goal, is_met in goals.items():
        print(verdict(goal, is_met))
    return all(goals.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2_000_000, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--launcher", choices=("ray", "process"), default="ray")
    arguments = parser.parse_args()
    gc.set_threshold(50_000)  # or the callers are the bottleneck
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as journals:
        repository.write_models(Path(folder), Path(journals), batch_rows=_BATCH_ROWS)
        command = (TRIMARAN, "serve", f"--launcher={arguments.launcher}")
        with Server(folder, *repository.SERVE_ALL, command=command) as server:
            results = uvloop.run(_soak(server, Path(folder), arguments.requests, arguments.seed))
        raise SystemExit(not _report(*results, Path(journals)))


if __name__ == "__main__":
    main()
