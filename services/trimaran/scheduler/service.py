"""The scheduler process: accepts links, follows the catalog and answers questions."""

import asyncio
import json
import logging
from collections import Counter
from contextlib import suppress
from typing import Any

from trimaran.cluster.gpus import GpuProbe
from trimaran.model.errors import ServingError
from trimaran.model.options import ServerOptions
from trimaran.scheduler.metrics import render_metrics
from trimaran.scheduler.model_metrics import ModelMetrics
from trimaran.scheduler.peers import GatewayPeer, WorkerPeer
from trimaran.scheduler.router import Router
from trimaran.scheduler.usage import Usage, UsageMeter
from trimaran.telemetry.logs import Logs
from trimaran.wire import messages
from trimaran.wire.control_client import ControlClient
from trimaran.wire.link import Link
from trimaran.wire.messages import LINK_VERSION, AnyQuestion, Hello, Message
from trimaran.wire.proto import control_pb2, inference_pb2
from trimaran.wire.tasks import until_terminated

logger = logging.getLogger(__name__)

# Ends the wait of models whose warm-ups call each other.
_LOAD_WAIT_S = 300


async def serve(options: ServerOptions, logs: Logs) -> None:
    await until_terminated(Scheduler(options, logs).run())


class Scheduler:
    def __init__(self, options: ServerOptions, logs: Logs) -> None:
        self.router = Router(options)
        self.model_metrics = ModelMetrics()
        self._options = options
        self._logs = logs
        self._meter = UsageMeter(GpuProbe(), options)
        self._control = ControlClient(options.control_socket)
        self._catalog = control_pb2.Catalog()
        self._catalog_changed = asyncio.Event()
        self._workers: dict[str, WorkerPeer] = {}
        self._half_connected: dict[str, dict[str, Link]] = {}  # workers with one link so far, by role
        self._awaited: Counter[str] = Counter()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            first_catalog = self._catalog_changed.wait()
            tasks.create_task(self._control.follow(self._apply, self._report))
            tasks.create_task(self._meter.start())
            await first_catalog
            self._options.scheduler_socket.unlink(missing_ok=True)
            await asyncio.get_running_loop().create_unix_server(
                lambda: _Greeter(self).link, self._options.scheduler_socket, backlog=1024
            )

    def connect(self, hello: Hello, link: Link) -> None:
        if hello.role == "gateway":
            link.peer = GatewayPeer(self, link)
            return
        links = self._half_connected.setdefault(hello.worker_id, {})
        links[hello.role] = link
        if len(links) == 2:
            del self._half_connected[hello.worker_id]
            if replaced := self._workers.get(hello.worker_id):
                replaced.disconnected()
            worker = self._workers[hello.worker_id] = WorkerPeer(self, hello, links["work"], links["side"])
            worker.send_aside(messages.ConfigureLogs(self._log_changes()))
            worker.load_if_placed()
            for each in links.values():
                early, each.peer = each.peer, worker
                assert isinstance(early, _Greeter)
                worker.receive(early.unhandled)

    def drop_half_connected(self, hello: Hello) -> None:
        self._half_connected.pop(hello.worker_id, None)

    def worker_changed(self, worker: WorkerPeer) -> None:
        self._control.report_soon()

    async def wait_for_load(self, model: str) -> None:
        self._awaited[model] += 1
        self._control.report_soon()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOAD_WAIT_S):
                    while model in self._catalog.loading:
                        await self._catalog_changed.wait()
        finally:
            self._awaited -= Counter([model])

    async def answer(self, question: AnyQuestion) -> Any:
        revisions = self.router.revisions
        match question:
            case messages.AskReady():
                if not all(revision in revisions for revision in question.revisions):
                    return False
                return all(await asyncio.gather(*(revisions[revision].is_ready() for revision in question.revisions)))
            case messages.AskModelReady():
                try:
                    return await self.router.find(question.model, question.version).is_ready()
                except ServingError:
                    return False
            case messages.AskStatistics():
                usage = await self._usage(with_host=False)
                response = inference_pb2.ModelStatisticsResponse()
                for served in filter(None, map(self.router.revisions.get, question.revisions)):
                    entry = response.model_stats.add(name=served.revision.model, version=str(served.revision.version))
                    served.statistics.write_to(entry)
                    if memory := usage.models.get((served.revision.model, served.revision.version)):
                        entry.memory_usage.extend(memory.messages())
                return response.SerializeToString()
            case messages.AskMetrics():
                usage = await self._usage(with_host=True)
                page = render_metrics(self.router.revisions.values(), self._options, self.router.cache, usage)
                return page + self.model_metrics.render()
            case messages.AskMetric():
                return self.model_metrics.declare(question.series)
            case messages.AskOpenSequences():
                return sum(served.open_sequences for served in revisions.values())
            case messages.AskLoad(model=model, config_json=config_json, files=files):
                await self._control.call(
                    "Load", control_pb2.LoadRequest(model=model, config_json=config_json, files=files)
                )
            case messages.AskUnload(model=model, unload_dependents=unload_dependents):
                await self._control.call(
                    "Unload", control_pb2.UnloadRequest(model=model, unload_dependents=unload_dependents)
                )
        return None

    async def _usage(self, with_host: bool) -> Usage:
        processes = filter(None, (worker.process for worker in self._workers.values()))
        return await self._meter.measure(processes, with_host=with_host)

    def _apply(self, catalog: control_pb2.Catalog) -> None:
        logs_changed = catalog.log_settings_json != self._catalog.log_settings_json
        self._catalog = catalog
        self.router.apply(catalog.revisions)
        if logs_changed:
            self._logs.apply(self._log_changes())

        known = {spec.worker_id for revision in catalog.revisions for spec in revision.instances}
        for worker_id, worker in list(self._workers.items()):
            if worker.is_connected:
                worker.load_if_placed()
                if logs_changed:
                    worker.send_aside(messages.ConfigureLogs(self._log_changes()))
            elif worker_id not in known:
                del self._workers[worker_id]

        self._catalog_changed.set()
        self._catalog_changed = asyncio.Event()

    def _log_changes(self) -> dict[str, Any]:
        changes: dict[str, Any] = json.loads(self._catalog.log_settings_json or "{}")
        return changes

    def _report(self) -> control_pb2.Report:
        workers = [worker.report for worker in self._workers.values()]
        return control_pb2.Report(role=control_pb2.Report.ROLE_SCHEDULER, workers=workers, awaited=self._awaited)


class _Greeter:
    """Stands for a peer until it has said who it is and, if it is a worker, opened both its links."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.link = Link(self)
        self.unhandled: list[Message] = []
        self._scheduler = scheduler
        self._hello: Hello | None = None

    def receive(self, received: list[Message]) -> None:
        self.unhandled += received
        if self._hello is not None:
            return
        hello = self.unhandled.pop(0)
        if not isinstance(hello, Hello) or hello.version != LINK_VERSION:
            logger.error("closing a link from a peer that does not speak version %d", LINK_VERSION)
            self.link.close()
            return
        self._hello = hello
        self._scheduler.connect(hello, self.link)
        if hello.role == "gateway":
            self.link.peer.receive(self.unhandled)

    def disconnected(self) -> None:
        if self._hello is not None:
            self._scheduler.drop_half_connected(self._hello)
