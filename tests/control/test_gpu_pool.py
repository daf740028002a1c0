"""Admission, with a stand-in for the probe: one GPU, whose memory the loads never get round to taking."""

import asyncio

import pytest

from trimaran.cluster.gpus import Inventory
from trimaran.cluster.nvml import Device, Memory
from trimaran.control.gpu_pool import GpuPool
from trimaran.control.placement import Demand
from trimaran.control.state import Place, State
from trimaran.model.errors import ServingError
from trimaran.model.options import GpuOptions


class Probe:
    def __init__(self, uuid="GPU-a"):
        self.inventory = Inventory({1: Device(uuid, "T4", (7, 5))})
        self.questions = 0

    async def memories(self, patience_s):
        self.questions += 1
        return {1: Memory(1000, 1000)}


async def load(pool, size_bytes, is_awaited=False):
    async with pool.admit("m", [Demand((1,), size_bytes)], lambda: is_awaited) as gpu_ids:
        return gpu_ids


def test_a_load_waits_for_a_promise_unless_it_fits_beside_it_or_is_awaited():
    async def scenario():
        pool = GpuPool(probe := Probe(), GpuOptions(), State())
        with pytest.raises(RuntimeError):
            async with pool.admit("first", [Demand((1,), 600)], lambda: False):
                assert await load(pool, 400) == await load(pool, 600, is_awaited=True) == [1]
                waiting = asyncio.create_task(load(pool, 401))
                await asyncio.sleep(0)
                assert (probe.questions, waiting.done()) == (4, False)
                raise RuntimeError("a load that fails gives its promise back too")
        assert await waiting == [1]

    asyncio.run(scenario())


def test_nvml_that_hangs_fails_the_load():
    async def hang(patience_s):
        raise TimeoutError

    probe = Probe()
    probe.memories = hang
    with pytest.raises(ServingError, match="NVML did not answer"):
        asyncio.run(load(GpuPool(probe, GpuOptions(), State()), 1))


@pytest.mark.parametrize(
    ("uuid", "backend", "kind", "expected"),
    [
        ("GPU-a", "tensorrt", "GPU", ("GPU-a", 0)),
        ("GPU-a", "python", "GPU", ("", 1)),
        ("MIG-a", "python", "GPU", ("MIG-a", 0)),
        ("GPU-a", "pytorch", "MODEL", ("", 1)),
    ],
)
def test_what_a_worker_sees(uuid, backend, kind, expected):
    access = GpuPool(Probe(uuid), GpuOptions(), State()).access(backend, Place("m_0_0", 0, kind, 1))
    assert (access.only_uuid, access.device_id) == expected
