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
from trimaran.host.metrics_port import serve_metrics_port
from trimaran.model.options import ServerOptions
from trimaran.telemetry.logs import Logs
from trimaran.telemetry.prometheus import Page
from trimaran.wire import addresses
from trimaran.wire.tasks import until_terminated

logger = logging.getLogger(__name__)

_CLUSTER_GONE_AFTER_S = 15
_DIAL_TIMEOUT_S = 2


async def serve(options: ServerOptions, _logs: Logs) -> None:
    files = RayFiles(Path(options.run_dir))
    if options.node.is_head:
        await serve_metrics_port(options, has_started=files.node_record.exists)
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
        await serve_metrics_port(
            options,
            has_started=lambda: bool(self._node_id),
            why_unready=self._why_unready,
            metrics=self._metrics,
        )
        await agent.open()
        reporting = asyncio.create_task(self._keep_reporting())
        await until_terminated(asyncio.wait_for(reporting, None))

        self._is_draining = True
        waits = [asyncio.create_task(agent.drain()), asyncio.create_task(self._until_cluster_is_gone())]
        done, _ = await asyncio.wait(waits, timeout=options.exit_timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            models = sorted({info.model for info in agent.workers.running})
            logger.warning(
                "the instances of %s have not moved in %g s (--exit-timeout-secs)", models, options.exit_timeout_s
            )
        await agent.deregister(self._node_id)

    async def _until_cluster_is_gone(self) -> None:
        """Returns once the rest of the cluster has gone, as after `helm uninstall`. No request can come then."""
        head, schedulers = self._options.ray_address, self._options.mesh.schedulers_address
        heard_s = monotonic()
        while monotonic() - heard_s < _CLUSTER_GONE_AFTER_S:
            await asyncio.sleep(1)
            if self._agent.order or not schedulers or await _answers(head) or await _answers(schedulers):
                heard_s = monotonic()
        logger.warning("control, Ray's head and the schedulers have all gone, so the instances stop here")

    async def _keep_reporting(self) -> NoReturn:
        """Each time that the node joins Ray it has a new id, and no workers."""
        while True:
            with closing(await self._files.wait_for_node()) as ray_node:
                self._node_id = self._files.node_id.read_text()
                async with asyncio.TaskGroup() as tasks:
                    reporting = tasks.create_task(self._agent.keep_reporting(self._node_id))
                    await ray_node.wait()
                    reporting.cancel()
            await self._agent.deregister(self._node_id)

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
        _, writer = await asyncio.wait_for(asyncio.open_connection(*addresses.split(address)), _DIAL_TIMEOUT_S)
        writer.close()
        return True
    return False
