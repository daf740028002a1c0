"""How each server is started, and the set-ups among which its best is sought."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from load_tests.models import substitute
from load_tests.rivals.apps import REPLICA_PORTS_FILE
from load_tests.servers import PEERS_BIN, Server, serving, trimaran_command, triton_command

_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Setup:
    workers: int
    batch_size: int  # 1 turns batching off

    def __str__(self) -> str:
        batches = f"batches of up to {self.batch_size}" if self.batch_size > 1 else "no batching"
        return f"{self.workers} worker{'s' * (self.workers != 1)}, {batches}"


@dataclass(frozen=True)
class Contender:
    title: str
    start: Callable[[Setup, Path], AbstractContextManager[Server]]  # given an empty folder
    program: str = ""  # what scripts/install-peers puts in PEERS_BIN for it
    protocols: tuple[str, ...] = ("json", "grpc")
    batch_sizes: tuple[int, ...] = (64,)
    fewest_workers: int = 1
    most_workers_per_cpu: int = 2

    @contextmanager
    def serving(self, setup: Setup) -> Iterator[Server]:
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as folder,
            self.start(setup, Path(folder)) as server,
        ):  # short, for Ray
            yield server


class _Rival(Server):
    has_statistics = False
    ready_path = "/v2/models/add_sub/ready"

    def is_ready(self) -> bool:
        with suppress(OSError):
            return self.http(self.ready_path)[0].status == 200
        return False


class _Mosec(_Rival):
    ready_path = "/"


class _RayServe(_Rival):
    def __init__(self, folder: Path, process: psutil.Process, ports: dict[str, int]) -> None:
        super().__init__(process, ports)
        self._ports_file = folder / REPLICA_PORTS_FILE

    def is_ready(self) -> bool:
        return self._ports_file.exists()

    def replicas(self) -> list[Server]:
        return [Server(self._process, {"http": port}) for port in json.loads(self._ports_file.read_text())]


def entrances(server: Server) -> list[Server]:
    """Those among which the load is shared."""
    return server.replicas() if isinstance(server, _RayServe) else [server]


def _start_on_repository(command: list[str], setup: Setup, folder: Path) -> AbstractContextManager[Server]:
    config = shutil.copytree(_ROOT / "model_repository/add_sub", folder / "add_sub") / "config.pbtxt"
    substitute(config, r"\bcount: \d+", f"count: {setup.workers}")
    substitute(config, r"max_batch_size: \d+", f"max_batch_size: {setup.batch_size}")
    return serving(command, folder)


def _app_command(program: str, module: str, setup: Setup) -> list[str]:
    python = ["env", f"PYTHONPATH={_ROOT}:{_ROOT / 'services'}", str(PEERS_BIN / program)]
    return [*python, "-m", f"{__package__}.{module}", f"--workers={setup.workers}", f"--batch-size={setup.batch_size}"]


def _start_mosec(setup: Setup, folder: Path) -> AbstractContextManager[Server]:
    return serving(_app_command("mosec-python", "mosec_app", setup), folder, _Mosec)


def _start_mlserver(setup: Setup, folder: Path) -> AbstractContextManager[Server]:
    return serving(_app_command("mlserver-python", "mlserver_app", setup), folder, _Rival)


def _start_ray_serve(setup: Setup, folder: Path) -> AbstractContextManager[Server]:
    return serving(_app_command("ray-serve-python", "ray_serve_app", setup), folder, partial(_RayServe, folder))


# By their names in scripts/install-peers. Trimaran's request path is the same with either launcher.
CONTENDERS = {
    "trimaran": Contender("Trimaran", partial(_start_on_repository, trimaran_command("process"))),
    "triton": Contender("Triton", partial(_start_on_repository, triton_command()), "tritonserver"),
    "mosec": Contender("mosec", _start_mosec, "mosec-python", ("json",), batch_sizes=(1, 16, 32, 64)),
    "mlserver": Contender("MLServer", _start_mlserver, "mlserver-python", batch_sizes=(1, 32), fewest_workers=0),
    # A replica is an event loop that waits for no other process, so one fills a core.
    "ray_serve": Contender(
        "Ray Serve", _start_ray_serve, "ray-serve-python", ("json",), batch_sizes=(1, 64), most_workers_per_cpu=1
    ),
}
