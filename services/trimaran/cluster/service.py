"""The main process of `trimaran node`, beside the one that owns its Ray node."""

import asyncio
import logging
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from trimaran.cluster.agent import Agent
from trimaran.cluster.host_metrics import GpuMeter, add_gpus, add_host
from trimaran.cluster.probes import serve_probes
from trimaran.cluster.ray_files import RayFiles
from trimaran.model.options import ServerOptions
from trimaran.telemetry.logs import Logs
from trimaran.telemetry.prometheus import Page
from trimaran.wire.tasks import until_terminated

logger = logging.getLogger(__name__)


async def serve(options: ServerOptions, _logs: Logs) -> None:
    files = RayFiles(Path(options.run_dir))
    if options.node.is_head:
        await serve_probes(options, has_started=files.node_record.exists)
        await until_terminated()
    else:
        await _WorkerNode(options, files).serve()


class _WorkerNode:
    def __init__(self, options: ServerOptions, files: RayFiles) -> None:
        self._options = options
        self._files = files
        self._agent = Agent(options)
        self._meter = GpuMeter(self._agent.machine.gpus)
        self._node_id = ""  # empty until it has joined Ray
        self._is_draining = False

    async def serve(self) -> None:
        options, agent = self._options, self._agent
        await serve_probes(
            options,
            has_started=lambda: bool(self._node_id),
            why_unready=self._why_unready,
            metrics=self._metrics,
        )
        await agent.open()
        attending = asyncio.create_task(self._attend())
        await until_terminated(asyncio.wait_for(attending, None))

        self._is_draining = True
        try:
            await asyncio.wait_for(agent.drain(), options.exit_timeout_s)
        except TimeoutError:
            models = sorted({facts.model for facts in agent.workers.running})
            logger.warning(
                "the instances of %s have not moved in %g s (--exit-timeout-secs)", models, options.exit_timeout_s
            )
        await agent.say_farewell(self._node_id)

    async def _attend(self) -> NoReturn:
        """Each time that the node joins Ray it has a new id, and no workers."""
        while True:
            with closing(await self._files.wait_for_node()) as ray_node:
                self._node_id = self._files.node_id.read_text()
                async with asyncio.TaskGroup() as tasks:
                    reporting = tasks.create_task(self._agent.attend(self._node_id))
                    await ray_node.wait()
                    reporting.cancel()
            await self._agent.say_farewell(self._node_id)

    async def _metrics(self) -> str:
        page = Page()
        if self._options.metrics.gpu:
            uuids = {gpu_id: gpu.uuid for gpu_id, gpu in self._agent.machine.gpus.inventory.gpus.items()}
            add_gpus(page, await self._meter.readings(), uuids)
        if self._options.metrics.cpu:
            add_host(page)
        return page.text()

    async def _why_unready(self) -> str:
        if self._is_draining:
            return "draining"
        return "" if self._agent.is_accepted else "control has not accepted this node yet"
