"""What this worker's process holds, for a scheduler on another host, which cannot look."""

import os
from contextlib import suppress
from functools import cache

from trimaran.host.memory import own_resident_bytes
from trimaran.host.nvml import Nvml, NvmlError


def own_memory() -> tuple[int, dict[str, int]]:
    """Resident bytes, and GPU bytes by UUID. It blocks."""
    gpu_bytes = {}
    if nvml := _nvml():
        for device in nvml.devices():
            if size_bytes := nvml.reading(device.uuid).bytes_by_pid.get(os.getpid()):
                gpu_bytes[device.uuid] = size_bytes
    return own_resident_bytes(os.getpid()), gpu_bytes


@cache
def _nvml() -> Nvml | None:
    with suppress(ModuleNotFoundError, NvmlError):
        return Nvml.open()
    return None
