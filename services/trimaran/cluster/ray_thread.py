"""Calls to Ray, made from an event loop."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trimaran.cluster.ray_files import RayFiles
from trimaran.host.processes import ProcessHandle
from trimaran.wire.tasks import spawn

T = TypeVar("T")


class RayThread:
    """One thread keeps the calls in order, so a kill follows the start that it undoes."""

    def __init__(self, files: RayFiles) -> None:
        self._files = files
        self._executor = ThreadPoolExecutor(1, "ray-driver")

    async def connect(self, *, keep_credentials: bool = False) -> None:
        """Once per process. A Ray driver cannot move to a new node, so the process exits when this host's does."""

        def import_driver() -> None:  # it takes half a second, and must follow `configure_environment`
            from trimaran.cluster.ray_driver import RayDriver  # noqa: PLC0415

            self._driver_class = RayDriver

        self._files.configure_environment(keep_credentials=keep_credentials)
        await self.call(import_driver)
        spawn(_exit_with(await self._files.wait_for_node()))
        self.driver = await self.call(self._driver_class, self._files)

    def call(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._executor.submit(function, *arguments))

    def kill(self, actor_name: str) -> None:
        self._executor.submit(self.driver.kill, actor_name)


async def _exit_with(ray_node: ProcessHandle) -> None:
    await ray_node.wait()
    print("The Ray node has gone, so control starts afresh.", file=sys.stderr, flush=True)
    os._exit(1)  # a Ray driver's own shutdown would wait for the head
