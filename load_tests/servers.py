"""Starts a server on loopback, and reads what its whole process tree uses."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

HOST = "127.0.0.1"
PEERS_BIN = Path(os.environ.get("PEERS") or Path.home() / ".cache/trimaran/peers") / "bin"
TRITON_ONNX = PEERS_BIN / "tritonserver-onnx"
_TIMEOUT_S = 120


class BenchmarkError(Exception):
    """A server failed or gave a wrong answer, so its figures would mean nothing."""


def triton_command() -> list[str]:
    """It listens on loopback, and serves ONNX models only if that backend has been built."""
    return [str(TRITON_ONNX if TRITON_ONNX.exists() else PEERS_BIN / "tritonserver")]


def trimaran_command(launcher: str) -> list[str]:
    addresses = [f"--{service}-address={HOST}" for service in ("http", "grpc", "metrics")]
    return [str(Path(sys.executable).with_name("trimaran")), "serve", f"--launcher={launcher}", *addresses]


class Server:
    has_statistics = True  # whether it answers `request_counts`

    def __init__(self, process: psutil.Process, ports: dict[str, int]) -> None:
        self._process = process
        self.ports = ports  # by service: http, grpc, metrics

    def http(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with closing(http.client.HTTPConnection(HOST, self.ports["http"], timeout=_TIMEOUT_S)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response, response.read()

    def is_ready(self) -> bool:
        with suppress(OSError):
            return self.http("/v2/health/ready")[0].status == http.client.OK
        return False

    def request_counts(self, model: str) -> tuple[int, int]:
        """Successes and failures, by the server's own statistics."""
        statistics = json.loads(self.http(f"/v2/models/{model}/stats")[1])["model_stats"][0]["inference_stats"]
        return statistics["success"]["count"], statistics["fail"]["count"]

    def gauge(self, name: str) -> float:
        """Summed over its series."""
        with closing(http.client.HTTPConnection(HOST, self.ports["metrics"], timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name + "{"))

    def cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self.tree())

    def pss_bytes(self) -> int:
        return sum(process.memory_full_info().pss for process in self.tree())

    def tree(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


@contextmanager
def serving(
    command: list[str],
    repository: Path,
    kind: Callable[[psutil.Process, dict[str, int]], Server] = Server,
    *,
    variables: dict[str, str] | None = None,
) -> Iterator[Server]:
    """Yields the server once it is ready. `variables` are added to its environment."""
    ports = _free_ports("http", "grpc", "metrics")
    flags = [f"--model-repository={repository}", *(f"--{service}-port={port}" for service, port in ports.items())]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log, env=os.environ | (variables or {}))
        server = kind(psutil.Process(process.pid), ports)
        try:
            deadline = time.monotonic() + _TIMEOUT_S
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError("it did not become ready")
                time.sleep(0.02)
            yield server
        except BenchmarkError as error:
            log.seek(0)
            raise BenchmarkError(f"{Path(command[0]).name}: {error}\nIts log ends:\n{log.read()[-3000:]}") from error
        finally:
            _stop(process, server)


def _stop(process: subprocess.Popen[bytes], server: Server) -> None:
    tree = server.tree() if process.poll() is None else []
    process.send_signal(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    for leftover in tree:
        with suppress(psutil.NoSuchProcess):
            leftover.kill()
    process.wait()


def _free_ports(*names: str) -> dict[str, int]:
    with ExitStack() as held:
        return {name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}
