"""A real cluster with each part on a host of its own, and the ways to hurt it."""

import asyncio
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from load_tests.chaos import repository
from load_tests.chaos.history import Model
from load_tests.chaos.network import Network
from load_tests.chaos.plan import CONTROL, GATEWAYS, NODES, SCHEDULERS, Action, Step
from load_tests.chaos.traffic import until
from tests.support.mesh import Mesh, Part
from tests.support.server import is_gone

_HEAD = "head"


class Cluster(ExitStack):
    """On leaving, each part's log is written to `logs`."""

    def __init__(self, models: Path, journals: Path, logs: Path) -> None:
        super().__init__()
        self.models = models
        self.parts: dict[str, Part] = {}
        self._journals, self._logs = journals, logs
        network = self.enter_context(Network())
        self._hosts = {name: network.add_host() for name in (_HEAD, CONTROL, *SCHEDULERS, *GATEWAYS, *NODES)}
        hosts = {"head_host": self._hosts[_HEAD].address, "control_host": self._hosts[CONTROL].address}
        self._mesh = Mesh(models, *repository.SERVE_ALL, **hosts)
        self.callback(self._mesh.__exit__, None)

    async def start(self) -> None:
        for name in self._hosts:
            self._start(name)
        for name in self._hosts:
            await self.until_ready(name)

    async def until_ready(self, name: str) -> None:
        part = self.parts[name]
        await until(lambda: part.probe("ready") == 200, lambda: f"{name} to be ready")

    async def stop_worker_holding(self, model: Model, tags: Container[int]) -> psutil.Process:
        """Returns a worker that SIGSTOP has caught executing one of the tags, which may change meanwhile."""
        caught = []

        def holds_one(process: psutil.Process) -> bool:
            return any(tag in tags for tag in repository.running(self._journals, model, process.pid))

        def catch() -> bool:
            with suppress(psutil.NoSuchProcess):
                for worker in filter(holds_one, [each for node in NODES for each in self.parts[node].tree()]):
                    if worker.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                        worker.suspend()
                        if holds_one(worker):
                            caught.append(worker)
                            return True
                        worker.resume()
            return False

        await until(catch, lambda: f"a worker of {model} to be busy")
        return caught[0]

    async def kill(self, name: str) -> None:
        service = self._service(name)
        service.kill()
        await until(lambda: is_gone(service), lambda: f"{name} to die")

    async def replace(self, name: str) -> None:
        await asyncio.to_thread(self.parts[name].kill)
        self._start(name)

    @contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        service = self._service(name)
        service.suspend()
        yield
        service.resume()

    @contextmanager
    def cut(self, step: Step) -> Iterator[None]:
        ways = [(self._hosts[step.target], self._hosts[other]) for other in step.others]
        if step.action is not Action.CUT_ONE_WAY:
            ways += [(to, sender) for sender, to in ways]
        for sender, to in ways:
            sender.lose_packets_to(to)
        yield
        for sender, to in ways:
            sender.reach(to)

    def _service(self, name: str) -> psutil.Process:
        return self.parts[name].service(self.parts[name].kind)

    def _start(self, name: str) -> None:
        host, kind = self._hosts[name], name.partition("-")[0]
        options = {"prefix": host.prefix} | ({} if name in (_HEAD, CONTROL) else {"host": host.address})
        part = self.parts[name] = getattr(self._mesh, kind)(*([name] if name in NODES else []), **options)
        log = self._logs / f"{name}.{part.process.pid}.log"
        self.callback(lambda: log.write_text(part.log))
