"""What the GPUs and the workers' processes are using, measured when it is asked for."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from trimaran.cluster.gpus import GpuProbe
from trimaran.cluster.nvml import Reading
from trimaran.model.options import ServerOptions
from trimaran.wire.proto.inference_pb2 import MemoryUsage

logger = logging.getLogger(__name__)

_NVML_PATIENCE_S = 2


class WorkerProcess(NamedTuple):
    model: str
    version: int
    pid: int
    is_on_gpu: bool
    pinned_bytes: int


@dataclass
class ModelMemory:
    """Of all the workers of one version of a model."""

    resident_bytes: int = 0
    pinned_bytes: int = 0
    gpu_bytes: Counter[int] = field(default_factory=Counter)  # by GPU id

    def messages(self) -> list[MemoryUsage]:
        entries = [MemoryUsage(type="CPU_PINNED", byte_size=self.pinned_bytes)] if self.pinned_bytes else []
        return entries + [MemoryUsage(type="GPU", id=gpu, byte_size=size) for gpu, size in self.gpu_bytes.items()]


@dataclass
class Usage:
    uuids: dict[int, str] = field(default_factory=dict)  # by GPU id
    readings: dict[int, Reading] = field(default_factory=dict)  # likewise; energy counts from the scheduler's start
    models: dict[tuple[str, int], ModelMemory] = field(default_factory=dict)
    pinned_pool_bytes: int = 0


class UsageMeter:
    def __init__(self, probe: GpuProbe, options: ServerOptions) -> None:
        self._probe = probe
        self._options = options
        self._first_energy_j: dict[int, float] = {}

    async def start(self) -> None:
        await self._probe.discover(self._options.gpu.min_compute_capability)
        await self._readings()

    async def measure(self, workers: Iterable[WorkerProcess], *, with_host: bool) -> Usage:
        """Without the host, `resident_bytes` stays 0."""
        workers = list(workers)
        resident = await asyncio.to_thread(_resident_bytes, [worker.pid for worker in workers]) if with_host else {}
        readings = await self._readings()
        models: dict[tuple[str, int], ModelMemory] = defaultdict(ModelMemory)
        for worker in workers:
            memory = models[worker.model, worker.version]
            memory.resident_bytes += resident.get(worker.pid, 0)
            memory.pinned_bytes += worker.pinned_bytes
            for gpu_id, reading in readings.items():
                if worker.pid in reading.bytes_by_pid:
                    memory.gpu_bytes[gpu_id] += reading.bytes_by_pid[worker.pid]
        return Usage(
            uuids={gpu_id: gpu.uuid for gpu_id, gpu in self._probe.inventory.gpus.items()},
            readings=readings,
            models=dict(models),
            pinned_pool_bytes=self._options.gpu.pinned_pool_bytes * sum(worker.is_on_gpu for worker in workers),
        )

    async def _readings(self) -> dict[int, Reading]:
        try:
            readings = await self._probe.readings(_NVML_PATIENCE_S)
        except TimeoutError:
            logger.warning("NVML did not answer in %d s, so the GPUs' numbers are left out", _NVML_PATIENCE_S)
            return {}
        for gpu_id, reading in readings.items():
            if reading.energy_j is not None:
                first_j = self._first_energy_j.setdefault(gpu_id, reading.energy_j)
                readings[gpu_id] = reading._replace(energy_j=max(0, round(reading.energy_j - first_j, 3)))
        return readings


def _resident_bytes(pids: Iterable[int]) -> dict[int, int]:
    found = {}
    for pid in pids:
        with suppress(psutil.Error):
            found[pid] = psutil.Process(pid).memory_info().rss
    return found
