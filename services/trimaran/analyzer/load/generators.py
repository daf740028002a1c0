"""Drivers run in processes of their own, which nothing else interrupts. Each leaves when its parent does."""

import asyncio
import gc
import os
import resource
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

import uvloop

from trimaran.analyzer.load.driver import Driver
from trimaran.analyzer.load.window import Window, side_by_side
from trimaran.analyzer.load.workload import Load, Workload
from trimaran.model.errors import Failure, ServingError, internal


class Generators:
    def __init__(self, count: int) -> None:
        self._count = count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._working = 0

    def __enter__(self) -> Self:
        for _ in range(self._count):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                # In a session of its own, so that Ctrl-C is for the parent to handle.
                self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True))
            self._pipes.append(ours)
        return self

    def __exit__(self, *exception: object) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)  # it is ending its sequences
            process.kill()
            process.wait()

    def start(self, workload: Workload, load: Load) -> None:
        shares = load.shares(self._count)
        self._working = len(shares)
        self._ask([(workload, share) for share in shares])
        self._ask(["start"] * self._working)

    def cut(self) -> Window:
        return side_by_side(self._ask(["cut"] * self._working))

    def finish(self) -> Window:
        return side_by_side(self._ask(["finish"] * self._working))

    def _ask(self, commands: Sequence[object]) -> list[Any]:
        pipes = self._pipes[: len(commands)]
        try:
            for pipe, command in zip(pipes, commands, strict=True):
                pipe.send(command)
            answers = [pipe.recv() for pipe in pipes]
        except (EOFError, OSError) as error:
            raise internal("a load generator has died; is the machine out of memory?") from error
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.error()
        return answers


async def _run_commands(pipe: Connection) -> None:
    driver: Driver
    is_running = False
    try:
        while True:
            answer: Window | Failure | None = None
            match await _receive(pipe):
                case (workload, load):
                    try:
                        driver = Driver(workload, load)
                        await driver.connect()
                    except ServingError as error:
                        answer = error.failure
                case "start":
                    gc.collect()
                    gc.disable()  # a pause would be blamed on the server
                    driver.start()
                    is_running = True
                case "cut":
                    answer = driver.cut()
                case "finish":
                    answer, is_running = await driver.finish(), False
            pipe.send(answer)
    except (EOFError, OSError):
        if is_running:
            await driver.finish()


async def _receive(pipe: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(pipe.fileno())
    os.set_blocking(pipe.fileno(), True)  # the loop has changed that
    return pipe.recv()


if __name__ == "__main__":
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    uvloop.run(_run_commands(Connection(int(sys.argv[1]))))
