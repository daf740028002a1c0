"""A strict fake of nvidia-ml-py. The folder FAKE_NVML holds the made-up host, which every process shares.

`gpus.json` lists the devices. A file `UUID.PID` is that process's memory on that device, for as long as it lives.
While there is a file `hang`, no call about a device returns.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_INVALID_ARGUMENT = 2
NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_GPU_IS_LOST = 15
NVML_DEVICE_MIG_ENABLE = 1

# By the name of the real structure.
_FIELDS = {
    "c_nvmlMemory_t": ("total", "free"),
    "c_nvmlUtilization_t": ("gpu",),
    "c_nvmlProcessInfo_v3_t": ("pid", "usedGpuMemory"),
}
_is_initialised = False


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"NVML error {value}")
        self.value = value


class _Handle:
    def __init__(self, uuid):
        self.uuid = uuid


def _folder():
    return Path(os.environ["FAKE_NVML"])


def _cards():
    return json.loads((_folder() / "gpus.json").read_text())


def _find(uuid):
    for card in _cards():
        for device in (card, *filter(None, card.get("slices", []))):
            if device["uuid"] == uuid:
                return device
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def _require_init():
    if not _is_initialised:
        raise NVMLError(NVML_ERROR_UNINITIALIZED)


def _fact(handle, name):
    assert type(handle) is _Handle, f"{handle!r} is not a device's handle"
    _require_init()
    while (_folder() / "hang").exists():
        time.sleep(0.02)
    device = _find(handle.uuid)
    if device.get("is_lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    if device.get(name) is None:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return device[name]


def _structure(name, *values):
    return SimpleNamespace(**dict(zip(_FIELDS[name], values, strict=True)))


def _bytes_by_pid(uuid):
    found = {}
    for file in _folder().glob(f"{uuid}.*"):
        try:
            if psutil.Process(pid := int(file.suffix[1:])).status() != psutil.STATUS_ZOMBIE:
                found[pid] = int(file.read_text() or 0)
        except psutil.NoSuchProcess:
            continue
    return found


def _free_bytes(uuid):
    device = _find(uuid)
    return device["total_bytes"] - device.get("foreign_bytes", 0) - sum(_bytes_by_pid(uuid).values())


def _take(uuid, size_bytes):
    """What a model's allocation would do. False if there is no room."""
    if size_bytes > _free_bytes(uuid):
        return False
    (_folder() / f"{uuid}.{os.getpid()}").write_text(str(_bytes_by_pid(uuid).get(os.getpid(), 0) + size_bytes))
    return True


def nvmlInit():
    global _is_initialised  # noqa: PLW0603
    if isinstance(error := _cards(), int):
        raise NVMLError(error)
    _is_initialised = True


def nvmlDeviceGetCount():
    _require_init()
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    if not 0 <= index < nvmlDeviceGetCount():
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    return _Handle(_cards()[index]["uuid"])


def nvmlDeviceGetHandleByUUID(uuid):
    _require_init()
    return _Handle(_find(uuid)["uuid"])


def nvmlDeviceGetUUID(handle):
    return _fact(handle, "uuid")


def nvmlDeviceGetName(handle):
    return _fact(handle, "name")


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(_fact(handle, "capability"))


def nvmlDeviceGetMigMode(device):
    _fact(device, "slices")
    return [NVML_DEVICE_MIG_ENABLE, NVML_DEVICE_MIG_ENABLE]


def nvmlDeviceGetMaxMigDeviceCount(device):
    return len(_fact(device, "slices"))


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if (found := _fact(device, "slices")[index]) is None:
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return _Handle(found["uuid"])


def nvmlDeviceGetMemoryInfo(handle, version=None):
    assert version is None, "only the first form is faked"
    return _structure("c_nvmlMemory_t", _fact(handle, "total_bytes"), _free_bytes(handle.uuid))


def nvmlDeviceGetUtilizationRates(handle):
    return _structure("c_nvmlUtilization_t", _fact(handle, "busy_percent"))


def nvmlDeviceGetPowerUsage(handle):
    return _fact(handle, "power_mw")


def nvmlDeviceGetPowerManagementLimit(handle):
    return _fact(handle, "power_limit_mw")


def nvmlDeviceGetTotalEnergyConsumption(handle):
    return _fact(handle, "energy_mj")


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [_structure("c_nvmlProcessInfo_v3_t", *each) for each in _bytes_by_pid(_fact(handle, "uuid")).items()]
