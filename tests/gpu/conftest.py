"""These tests need a real GPU. They skip unless pytest has --gpu, and then fail without one."""

import asyncio

import pytest

from trimaran import cuda
from trimaran.host.gpus import HostGpus
from trimaran.model.options import GpuOptions


@pytest.fixture(scope="session", autouse=True)
def real_gpus():
    """By id."""
    probe = HostGpus()
    asyncio.run(probe.discover(GpuOptions().min_compute_capability))
    if not probe.inventory.gpus or not cuda.device_count():
        counts = f"NVML finds {len(probe.inventory.gpus)} usable GPUs, and CUDA {cuda.device_count()}"
        pytest.fail("; ".join([counts, *probe.inventory.warnings]), pytrace=False)
    return probe.inventory.gpus


@pytest.fixture(scope="session")
def launcher_flag(pytestconfig):
    return f"--launcher={pytestconfig.getoption('--launcher')}"
