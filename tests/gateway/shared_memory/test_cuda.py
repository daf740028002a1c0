"""The CUDA shared-memory extension, through Triton's clients and a real server, on the fake of CUDA."""

from contextlib import closing, suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import fake_gpu
from tests.support.gpu_models import Client, write_double
from tests.support.server import Server, wait_until
from trimaran import cuda

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_double(repository := tmp_path_factory.mktemp("models"))
    with Server(repository, "--allow-client-shm=true", env=fake_gpu.environment(gpus=2)) as running:
        yield running


@pytest.fixture
def device():
    with fake_gpu.fake_cuda(gpus=2):
        yield cuda.Device(1)


@pytest.fixture(params=["http", "grpc"])
def client(server, request):
    client = Client(server, request.param)
    with closing(client.api):
        yield client
        client.api.unregister_cuda_shared_memory()
        client.api.unregister_system_shared_memory()


def mappings(server):
    found = 0
    for descriptor in Path(f"/proc/{server.service('gateway').pid}/fd").iterdir():
        with suppress(OSError):
            found += "fake-gpu" in str(descriptor.readlink())
    return found


@pytest.mark.parametrize("count", [0, 3, 50_000])
def test_tensors_come_from_and_go_to_their_places(client, device, count):
    values, size_bytes = np.arange(count, dtype=np.float32), 4 * count
    memory = device.allocate(2 * size_bytes + 12)
    device.write(memory.address, b"left" + values.tobytes() + b"-" * (size_bytes + 4) + b"last")
    client.register("r", memory.ipc_handle(), memory.size_bytes, device_id=1)
    assert client.regions() == {"r": (1, memory.size_bytes)}
    client.double(count, ("r", size_bytes, 4), ("r", size_bytes + 4, size_bytes + 8))
    expected = b"left" + values.tobytes() + b"----" + (2 * values).tobytes() + b"last"
    assert device.read(memory.address, memory.size_bytes) == expected


@pytest.mark.parametrize(
    ("source", "destination", "phrase"),
    [
        (("r", 8, 12), ("r", 8, 0), "Invalid offset . byte size for shared memory region: 'r'"),
        (("r", 8, 0), ("r", 8, 12), "Invalid offset . byte size"),
        (("r", 8, 0), ("r", 8, 2**63 - 1), "Invalid offset for"),
        (("r", 8, 0), ("r", 4, 12), "should be at least 8 bytes"),
        (("other", 8, 0), ("r", 8, 0), "Unable to find shared memory region: 'other'"),
    ],
)
def test_nothing_outside_the_region_is_touched(client, device, source, destination, phrase):
    memory = device.allocate(64)
    device.write(memory.address, before := bytes(range(64)))
    client.register("r", memory.ipc_handle(), 16, device_id=1)
    with pytest.raises(InferenceServerException, match=phrase):
        client.double(2, source, destination)
    assert device.read(memory.address, 64) == before


def test_bad_registrations(client, device):
    handle = device.allocate(64).ipc_handle()
    client.register("taken", handle, 64, device_id=1)
    for arguments, phrase in [
        (("r", handle, 65, 1), "byte size 65 reaches beyond the 64 bytes"),
        (("r", handle[:-1], 64, 1), "has 63 bytes"),
        (("r", bytes(64), 64, 1), "failed to register shared memory region 'r'.*CUDA_ERROR_INVALID_VALUE"),
        (("r", handle, 64, 2), "there is no GPU 2"),
        (("taken", handle, 64, 1), "already in manager"),
    ]:
        with pytest.raises(InferenceServerException, match=phrase):
            client.register(*arguments)
    assert list(client.regions()) == ["taken"]


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"raw_handle": {"b64": ""}, "byte_size": 1}, b"no 'device_id' field"),
        ({"raw_handle": {"b64": "?"}, "byte_size": 1, "device_id": 0}, b"in base64"),
        ({"raw_handle": "AAAA", "byte_size": 1, "device_id": 0}, b"raw_handle"),
        ({"raw_handle": {"b64": ""}, "byte_size": -1, "device_id": 0}, b"byte_size"),
    ],
)
def test_bad_json(server, body, phrase):
    status, answer = server.http("/v2/cudasharedmemory/region/r/register", body)
    assert (status, phrase in answer) == (400, True), answer


def test_the_two_kinds_are_listed_and_cleared_apart(server, client, device):
    file = Path("/dev/shm", f"trimaran-test-{uuid4().hex}")
    file.write_bytes(bytes(8))
    try:
        client.api.register_system_shared_memory("system", file.name, 8)
    finally:
        file.unlink()
    client.register("gpu", device.allocate(8).ipc_handle(), 8, device_id=1)
    assert list(client.regions()) == ["gpu"]
    assert mappings(server) > 0
    client.api.unregister_cuda_shared_memory()
    assert [each["name"] for each in server.json("/v2/systemsharedmemory/status")] == ["system"]
    wait_until(lambda: mappings(server) == 0)

    client.register("gpu", device.allocate(8).ipc_handle(), 8, device_id=1)
    assert [each["name"] for each in server.json("/v2/systemsharedmemory/status")] == ["system"]
    client.api.unregister_system_shared_memory()
    assert list(client.regions()) == ["gpu"]
