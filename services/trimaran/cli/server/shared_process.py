"""A gateway with the scheduler on its event loop, as `trimaran serve` runs them on a small machine."""

import asyncio
import os

from trimaran.cli.server.lifeline import DRAINED_SIGNAL
from trimaran.gateway import service as gateway_service
from trimaran.model.options import ServerOptions
from trimaran.scheduler.service import Scheduler
from trimaran.telemetry.logs import Logs


async def serve(options: ServerOptions, logs: Logs) -> None:
    """If either service fails, so does the process. It outlasts the drain: control stops models through it."""
    supervisor = os.getppid()
    scheduler = Scheduler(options, logs)
    scheduling = asyncio.create_task(scheduler.run())
    gateway = asyncio.create_task(gateway_service.serve(options, logs))
    done, _ = await asyncio.wait([scheduling, gateway], return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
    if gateway.result():  # or else only our exit drops its clients, and the supervisor starts a scheduler alone
        scheduler.cancel_calls()
        os.kill(supervisor, DRAINED_SIGNAL)
        await scheduling
