"""A scheduler's CPU time for each image, at a rate that real gateways cannot offer on a small machine.

This process stands in for eight gateways, on real links to a real server's scheduler. Each image lies in shared memory
and leaves in a frame of its own. The model takes batches of 64, and every answer is checked by value.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import psutil
import uvloop

from load_tests.models import IMAGE_IN, substitute, write_library, write_repository
from load_tests.report import verdict
from load_tests.servers import BenchmarkError, serving, trimaran_command
from trimaran.model.options import ServerOptions
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Tensor, to_array
from trimaran.wire.control.client import ControlClient
from trimaran.wire.links.scheduler_links import SchedulerLinks
from trimaran.wire.proto.control_pb2 import Catalog, Report
from trimaran.wire.security.credentials import Credentials
from trimaran.wire.shared_memory.arena import Arena

GOAL_US = 40
_GATEWAYS, _IN_FLIGHT, _BATCH_ROWS = 8, 256, 64
_SHAPE = (1, 3, 224, 224)
_IMAGE_BYTES = 4 * 3 * 224 * 224


class _Client:
    """Sends one image again and again. All its values are the client's number, and so are its means."""

    def __init__(self, number: int, links: SchedulerLinks, revision: int, arena: Arena) -> None:
        self._number, self._links, self._revision = number, links, revision
        self._image = np.frombuffer(arena.take(_IMAGE_BYTES) or b"", np.uint8)
        self._image.view(np.float32)[:] = number

    async def ask(self, times: int) -> None:
        for _ in range(times):
            self._answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
            inputs = [Tensor("X", "FP32", _SHAPE, self._image)]
            self._links.submit(Request(inputs, [], revision=self._revision, size_bytes=_IMAGE_BYTES), self)
            for connection in self._links.connections.values():
                connection.link.flush()
            response = await self._answer
            if not response.outputs or abs(to_array(response.outputs[0])[0, -1] - self._number) > 0.01:
                raise BenchmarkError(f"image {self._number} got a wrong answer: {response.failure}")

    def respond(self, response: Response) -> None:
        self._answer.set_result(response)


async def _cpu_us_per_image(scheduler: psutil.Process, rounds: int) -> float:
    options = msgspec.json.decode(Path(scheduler.cmdline()[-1]).read_bytes(), type=ServerOptions)
    credentials, catalogs = Credentials.read(options.mesh), asyncio.Queue[Catalog]()
    control = ControlClient(options.control_address, credentials)
    following = asyncio.create_task(control.follow(catalogs.put_nowait, lambda: Report(role=Report.ROLE_GATEWAY)))
    catalog = await catalogs.get()
    following.cancel()
    gateways = [SchedulerLinks("gateway", credentials) for _ in range(_GATEWAYS)]
    for links in gateways:
        links.apply(catalog)
    arena = Arena(2 * _IN_FLIGHT * _IMAGE_BYTES)
    clients = [_Client(each, gateways[each % _GATEWAYS], catalog.revisions[0].id, arena) for each in range(_IN_FLIGHT)]

    await asyncio.gather(*(client.ask(3) for client in clients))  # to warm up
    before_s = sum(scheduler.cpu_times()[:2])
    await asyncio.gather(*(client.ask(rounds) for client in clients))
    return 1e6 * (sum(scheduler.cpu_times()[:2]) - before_s) / (rounds * _IN_FLIGHT)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m load_tests.scheduler_rate", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help=f"of {_IN_FLIGHT} images (default: %(default)s)")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        library, repository = Path(scratch, "library"), Path(scratch, "models")
        write_library(library, {IMAGE_IN})
        write_repository(library, repository, IMAGE_IN, 1, for_triton=False)
        substitute(
            repository / IMAGE_IN.name / "config.pbtxt", r"max_batch_size: \d+", f"max_batch_size: {_BATCH_ROWS}"
        )
        with serving([*trimaran_command("process"), "--schedulers=1"], repository) as server:
            (scheduler,) = (each for each in server.tree() if each.cmdline()[-2:-1] == ["scheduler"])
            cpu_us = uvloop.run(_cpu_us_per_image(scheduler, rounds))
    print(f"\nThe scheduler spends {cpu_us:.0f} µs on an image, so one core carries {1e6 / cpu_us:,.0f} a second")
    print(verdict(f"At most {GOAL_US} µs", cpu_us <= GOAL_US))


if __name__ == "__main__":
    main()
