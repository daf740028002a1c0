"""What a host and its GPUs are using. A node exports it, or on one machine the first scheduler."""

import logging
from collections.abc import Mapping

import psutil

from trimaran.host.gpus import HostGpus
from trimaran.host.nvml import Reading
from trimaran.telemetry.prometheus import NO_LABELS, Family, Labels, Page

logger = logging.getLogger(__name__)

# Those named `nv_*` have Triton's names, types and units.
HOST_FAMILIES = (
    CPU_UTILIZATION := Family("nv_cpu_utilization", "gauge", "Busy share of the host's CPUs, from 0 to 1"),
    MEMORY_TOTAL := Family("nv_cpu_memory_total_bytes", "gauge", "The host's memory"),
    MEMORY_USED := Family("nv_cpu_memory_used_bytes", "gauge", "The host's memory that is not available"),
    GPU_UTILIZATION := Family("nv_gpu_utilization", "gauge", "Share of the time that the GPU ran kernels, from 0 to 1"),
    GPU_MEMORY_TOTAL := Family("nv_gpu_memory_total_bytes", "gauge", "The GPU's memory"),
    GPU_MEMORY_USED := Family("nv_gpu_memory_used_bytes", "gauge", "The GPU's memory that is not free"),
    GPU_POWER := Family("nv_gpu_power_usage", "gauge", "Watts that the GPU draws"),
    GPU_POWER_LIMIT := Family("nv_gpu_power_limit", "gauge", "Watts that the GPU may draw"),
    GPU_ENERGY := Family("nv_energy_consumption", "counter", "Joules that the GPU has used since the server started"),
)

_NVML_TIMEOUT_S = 2


class GpuMeter:
    def __init__(self, gpus: HostGpus) -> None:
        self._gpus = gpus
        self._first_energy_j: dict[int, float] = {}

    async def readings(self) -> dict[int, Reading]:
        """By GPU id. Energy counts from the first call."""
        try:
            readings = await self._gpus.readings(_NVML_TIMEOUT_S)
        except TimeoutError:
            logger.warning("NVML did not answer in %d s, so the GPUs' numbers are left out", _NVML_TIMEOUT_S)
            return {}
        for gpu_id, reading in readings.items():
            if reading.energy_j is not None:
                first_j = self._first_energy_j.setdefault(gpu_id, reading.energy_j)
                readings[gpu_id] = reading._replace(energy_j=max(0, round(reading.energy_j - first_j, 3)))
        return readings


def add_gpus(page: Page, readings: Mapping[int, Reading], uuids: Mapping[int, str]) -> None:
    for gpu_id, reading in readings.items():
        labels, memory = Labels([("gpu_uuid", uuids[gpu_id])]), reading.memory
        for family, value in (
            (GPU_UTILIZATION, reading.utilization),
            (GPU_MEMORY_TOTAL, memory.total_bytes if memory else None),
            (GPU_MEMORY_USED, memory.used_bytes if memory else None),
            (GPU_POWER, reading.power_w),
            (GPU_POWER_LIMIT, reading.power_limit_w),
            (GPU_ENERGY, reading.energy_j),
        ):
            if value is not None:
                page.add(family, labels, value)


def add_host(page: Page) -> None:
    memory = psutil.virtual_memory()
    page.add(CPU_UTILIZATION, NO_LABELS, round(psutil.cpu_percent() / 100, 3))  # since the last scrape
    page.add(MEMORY_TOTAL, NO_LABELS, memory.total)
    page.add(MEMORY_USED, NO_LABELS, memory.total - memory.available)
