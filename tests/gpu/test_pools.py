"""The inventory, placement, metrics, DLPack and CUDA shared memory, on a real GPU."""

import json
import warnings
from contextlib import closing

import numpy as np
import pytest

from tests.repository.config.models import write
from tests.support.gpu_models import TENSORS, Client, write_double
from tests.support.metrics_page import MetricsPage
from tests.support.server import Server
from trimaran import cuda

pytestmark = pytest.mark.gpu

BALLAST_BYTES = 256 << 20
OUT_OF_MEMORY, ASSERTION = -1, -2
TORCH_MODEL = f"""
import os, torch, triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.device = torch.device("cuda", int(args["model_instance_device_id"]))
        self.ballast = torch.zeros({BALLAST_BYTES}, dtype=torch.uint8, device=self.device)

    def execute(self, requests):
        (request,) = requests
        x = torch.from_dlpack(request.inputs()[0].to_dlpack()).to(self.device)
        if x[0] == {OUT_OF_MEMORY}:
            torch.empty(1 << 42, dtype=torch.uint8, device=self.device)
        if x[0] == {ASSERTION}:
            x[torch.tensor([99], device=self.device)].cpu()
        there = pb.Tensor.from_dlpack("Y", x * 2)
        assert not there.is_cpu()
        back = torch.from_dlpack(there)
        assert back.device == self.device
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", back + 1)], parameters={{"pid": os.getpid()}})]
"""


@pytest.fixture(scope="module")
def gpu_id(real_gpus):
    return max(real_gpus)


@pytest.fixture(scope="module")
def server(tmp_path_factory, launcher_flag, gpu_id):
    write_double(repository := tmp_path_factory.mktemp("models"))
    config = f"{TENSORS} instance_group {{ gpus: {gpu_id} }}"
    write(repository / "torch", {"config.pbtxt": config, "1/model.py": TORCH_MODEL})
    huge = f"gpu: {{memory_bytes: {1 << 42}}}"
    write(repository / "huge", {"config.pbtxt": config, "1/model.py": TORCH_MODEL, "trimaran.yaml": huge})
    flags = ["--model-control-mode=explicit", "--load-model=double", "--load-model=torch", "--allow-client-shm=true"]
    with Server(repository, launcher_flag, *flags) as running:
        yield running


def infer(server, *values):
    inputs = [{"name": "X", "datatype": "FP32", "shape": [len(values)], "data": values}]
    return json.loads(server.http("/v2/models/torch/infer", {"inputs": inputs})[1])


def test_gpus_are_numbered_as_cuda_numbers_them(real_gpus):
    by_cuda = cuda.device_uuids()
    for gpu_id, gpu in real_gpus.items():
        if gpu.is_slice:
            pytest.skip("CUDA shows a process only one MIG slice")
        assert by_cuda[gpu_id] == gpu.uuid


def test_tensors_cross_dlpack_on_the_gpu(server):
    assert infer(server, 1, 2, 3)["outputs"][0]["data"] == [3, 5, 7]


def test_a_model_that_will_not_fit_is_refused(server, gpu_id):
    status, answer = server.http("/v2/repository/models/huge/load", {})
    assert status == 400
    assert f"needs at least 4,194,304 MiB, but GPU {gpu_id} (" in answer.decode()


def test_metrics(server, real_gpus, gpu_id):
    page, uuid = MetricsPage(server.metrics()), real_gpus[gpu_id].uuid
    used_bytes = page.value("nv_gpu_memory_used_bytes", gpu_uuid=uuid)
    assert BALLAST_BYTES < used_bytes < page.value("nv_gpu_memory_total_bytes", gpu_uuid=uuid)
    if not real_gpus[gpu_id].is_slice:
        assert 0 <= page.value("nv_gpu_utilization", gpu_uuid=uuid) <= 1
    if by_gpu := page.by("gpu_uuid", "trimaran_model_gpu_memory_bytes", model="torch"):
        assert by_gpu[uuid] > BALLAST_BYTES
    else:
        warnings.warn("memory by model is unchecked: NVML does not know this namespace's process ids", stacklevel=1)


def test_running_out_of_memory_fails_one_request(server):
    pid = infer(server, 1)["parameters"]["pid"]
    assert "out of memory" in infer(server, OUT_OF_MEMORY)["error"]
    assert infer(server, 1)["parameters"]["pid"] == pid


def test_an_instance_with_a_ruined_context_is_replaced(server):
    pid = infer(server, 1)["parameters"]["pid"]
    assert "error" in infer(server, ASSERTION)
    answer = infer(server, 1)
    assert answer["outputs"][0]["data"] == [3]
    assert answer["parameters"]["pid"] != pid


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_cuda_shared_memory(server, gpu_id, protocol):
    values, device, client = np.arange(100_000, dtype=np.float32), cuda.Device(gpu_id), Client(server, protocol)
    with closing(device.allocate(2 * values.nbytes)) as memory, closing(client.api):
        device.write(memory.address, values)
        client.register("r", memory.ipc_handle(), memory.size_bytes, gpu_id)
        try:
            client.double(len(values), ("r", values.nbytes, 0), ("r", values.nbytes, values.nbytes))
        finally:
            client.api.unregister_cuda_shared_memory("r")
        assert device.read(memory.address + values.nbytes, values.nbytes) == (2 * values).tobytes()
