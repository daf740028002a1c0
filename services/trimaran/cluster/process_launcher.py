"""Runs workers as plain child processes."""

import asyncio
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from trimaran.cluster.launcher import OnExit
from trimaran.cluster.nodes import LOCAL_NODE_ID, Node, ThisMachine
from trimaran.cluster.worker_watch import watch_worker
from trimaran.host.nvml import Memory
from trimaran.host.processes import ProcessHandle, record_process
from trimaran.model.options import GpuOptions
from trimaran.wire.tasks import spawn


class ProcessLauncher:
    def __init__(self, run_dir: Path, gpu: GpuOptions, *, module: str = "trimaran.worker") -> None:
        self.nodes: dict[str, Node] = {}
        self._machine = ThisMachine(gpu)
        self._workers_dir = run_dir / "workers"
        self._module = module
        self._handles: dict[str, ProcessHandle] = {}

    async def connect(self, on_exit: OnExit, on_nodes_changed: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self.nodes[LOCAL_NODE_ID] = await self._machine.describe()
        on_nodes_changed()
        self._workers_dir.mkdir(mode=0o700, exist_ok=True)

    def start(self, worker_id: str, spec_json: str, node_id: str) -> None:
        spec_file = self._file(worker_id, "json")
        child = None
        try:
            spec_file.write_text(spec_json, encoding="utf-8")
            # In a process group of its own, a worker does not hear Ctrl-C and is left to drain.
            command = [sys.executable, "-P", "-u", "-m", self._module, str(spec_file)]
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
            with suppress(ProcessLookupError):
                record_process(self._file(worker_id, "pid"), child.pid)
            self._watch(worker_id, ProcessHandle(child.pid), child)
        except OSError as error:
            if child:
                child.kill()
            asyncio.get_running_loop().call_soon(self._report, worker_id, f"could not be started: {error}")

    def adopt(self, worker_ids: Iterable[str]) -> None:
        for worker_id in worker_ids:
            if worker_id in self._handles:
                continue
            if handle := ProcessHandle.from_record(self._file(worker_id, "pid")):
                self._watch(worker_id, handle, child=None)
            else:
                asyncio.get_running_loop().call_soon(self._report, worker_id, "is gone")

    def kill(self, worker_id: str) -> None:
        if handle := self._handles.get(worker_id):
            handle.kill()

    async def gpu_memories(self, node_id: str) -> dict[int, Memory]:
        return await self._machine.gpu_memories()

    def _watch(self, worker_id: str, handle: ProcessHandle, child: subprocess.Popen[bytes] | None) -> None:
        async def report_exit() -> None:
            with closing(handle):
                how = await watch_worker(handle, child)
                del self._handles[worker_id]
            self._report(worker_id, how)

        self._handles[worker_id] = handle
        spawn(report_exit())

    def _report(self, worker_id: str, how: str) -> None:
        for extension in ("json", "pid"):
            with suppress(OSError):
                self._file(worker_id, extension).unlink()
        self._on_exit(worker_id, how)

    def _file(self, worker_id: str, extension: str) -> Path:
        return self._workers_dir / f"{quote(worker_id, safe='')}.{extension}"
