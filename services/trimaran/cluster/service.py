"""The main process of `trimaran node`, beside the one that owns its Ray node."""

import asyncio
import logging
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn

from trimaran.cluster.agent import Agent
from trimaran.cluster.ray_files import RayFiles
from trimaran.host.metrics import GpuMeter, add_gpus, add_host
from trimaran.host.probes import serve_probes
from trimaran.model.options import ServerOptions
from trimaran.telemetry.logs import Logs
from trimaran.telemetry.prometheus import Page
from trimaran.wire import addresses
from trimaran.wire.tasks import until_terminated

logger = logging.getLogger(__name__)

_DESERTED_AFTER_S = 15
_DIAL_PATIENCE_S = 2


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
        ways_out = [asyncio.create_task(agent.drain()), asyncio.create_task(self._until_deserted())]
        done, _ = await asyncio.wait(ways_out, timeout=options.exit_timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            models = sorted({facts.model for facts in agent.workers.running})
            logger.warning(
                "the instances of %s have not moved in %g s (--exit-timeout-secs)", models, options.exit_timeout_s
            )
        await agent.say_farewell(self._node_id)

    async def _until_deserted(self) -> None:
        """Returns once the rest of the cluster has gone, as after `helm uninstall`. No request can come then."""
        head, schedulers = self._options.ray_address, self._options.mesh.schedulers_address
        heard_s = monotonic()
        while monotonic() - heard_s < _DESERTED_AFTER_S:
            await asyncio.sleep(1)
            if self._agent.order or not schedulers or await _answers(head) or await _answers(schedulers):
                heard_s = monotonic()
        logger.warning("control, Ray's head and the schedulers have all gone, so the instances stop here")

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
        return "draining" if self._is_draining else self._agent.unready_reason


async def _answers(address: str) -> bool:
    with suppress(OSError):  # TimeoutError is one
        _, writer = await asyncio.wait_for(asyncio.open_connection(*addresses.split(address)), _DIAL_PATIENCE_S)
        writer.close()
        return True
    return False
