"""The workers on one node: gives each its files as it starts, and sees how it ends."""

import asyncio
import json
import logging
import socket
import struct
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from trimaran.cluster.fetched_folders import FetchedFolders
from trimaran.cluster.ray_files import AGENT_SOCKET, RayFiles
from trimaran.cluster.worker_watch import watch_worker
from trimaran.host.content_cache import ContentCache, cache_folder
from trimaran.host.processes import ProcessHandle, record_process
from trimaran.model.errors import ServingError
from trimaran.model.options import ServerOptions
from trimaran.wire.control.client import ControlClient
from trimaran.wire.tasks import keep_listening, spawn

logger = logging.getLogger(__name__)

_PEER_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_MAX_SPEC_BYTES = 64 * 2**20


class WorkerInfo(Struct):
    """Kept in a file, for the agent that follows this one."""

    worker_id: str
    pid: int
    model: str
    folder_key: str = ""


@dataclass
class _Worker:
    info: WorkerInfo
    process: ProcessHandle
    failure: str = ""


class NodeWorkers:
    def __init__(self, options: ServerOptions, control: ControlClient, on_change: Callable[[], None]) -> None:
        self._options = options
        self._run_dir = Path(options.run_dir)
        self._records = self._run_dir / "workers"
        self._folders = FetchedFolders(self._run_dir / "revisions", control, ContentCache.of(options))
        self._on_change = on_change
        self._workers: dict[str, _Worker] = {}
        self.exits: dict[str, str] = {}  # how each ended, until control has heard

    @property
    def running(self) -> list[WorkerInfo]:
        return [worker.info for worker in self._workers.values()]

    async def open(self) -> None:
        self._records.mkdir(mode=0o700, exist_ok=True)
        for record in self._records.glob("*.pid"):
            if process := ProcessHandle.from_record(record):
                self._watch(msgspec.json.decode(record.with_suffix(".json").read_bytes(), type=WorkerInfo), process)
        self._remove_unused_folders()
        (self._run_dir / AGENT_SOCKET).unlink(missing_ok=True)
        keep_listening(
            await asyncio.start_unix_server(self._accept_worker, self._run_dir / AGENT_SOCKET, limit=_MAX_SPEC_BYTES)
        )

    def kill(self, worker_id: str) -> None:
        if worker := self._workers.get(worker_id):
            worker.process.kill()

    async def _accept_worker(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ProcessLookupError):
            peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid = _PEER_CREDENTIALS.unpack(peer)[0]
            question = json.loads(await reader.readline())
            spec = json.loads(question["spec_json"])  # not a WorkerSpec, which would drop what a newer control adds
            info = WorkerInfo(question["worker_id"], pid, spec["model"])
            worker = self._watch(info, ProcessHandle(pid))
            try:
                await self._use_local_paths(spec, info)
            except (ServingError, OSError) as error:
                cause = error.message if isinstance(error, ServingError) else str(error) or "control does not answer"
                worker.failure = f"could not get the model's files onto its node: {cause}"
                logger.error("a worker of '%s' %s", info.model, worker.failure, extra={"model": info.model})
                if self._workers.get(info.worker_id) is worker:
                    worker.process.kill()
            else:
                answer = {"spec_json": json.dumps(spec), "output_fifo": str(RayFiles(self._run_dir).output_fifo)}
                writer.write(json.dumps(answer).encode() + b"\n")
            self._remove_unused_folders()

    async def _use_local_paths(self, spec: dict[str, Any], info: WorkerInfo) -> None:
        """Puts this node's paths in place of control's."""
        options = self._options
        info.folder_key, files = await self._folders.describe(
            spec["folder"], with_neighbours=spec["backend"] == "python"
        )
        spec["folder"] = str(await self._folders.fetch(spec["folder"], info.folder_key, files))
        spec["log"]["log_file"] = options.log.log_file
        spec["mesh"] |= {
            name: path for name, path in msgspec.to_builtins(options.mesh).items() if name.endswith("_file")
        }
        if spec.get("environment"):
            spec["environment"] |= {"cache_dir": str(cache_folder(options)), "cache_bytes": options.model_cache_bytes}
        self._record(info, "json").write_bytes(msgspec.json.encode(info))
        record_process(self._record(info, "pid"), info.pid)

    def _watch(self, info: WorkerInfo, process: ProcessHandle) -> _Worker:
        async def report_exit() -> None:
            with closing(process):
                how = await watch_worker(process)
                if self._workers.get(info.worker_id) is not worker:
                    return
                del self._workers[info.worker_id]
            self.exits[info.worker_id] = worker.failure or how
            self._on_change()
            for extension in ("pid", "json"):
                self._record(info, extension).unlink(missing_ok=True)
            self._remove_unused_folders()

        self.kill(info.worker_id)  # one with the same id, left by a control whose state is lost
        worker = self._workers[info.worker_id] = _Worker(info, process)
        spawn(report_exit())
        self._on_change()
        return worker

    def _remove_unused_folders(self) -> None:
        self._folders.keep_only({info.folder_key for info in self.running})

    def _record(self, info: WorkerInfo, extension: str) -> Path:
        return self._records / f"{quote(info.worker_id, safe='')}.{extension}"
