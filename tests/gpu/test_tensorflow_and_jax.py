"""TensorFlow and JAX on a real GPU. Each skips unless its CUDA build is installed, which `dev` does not do."""

from importlib.metadata import distributions

import pynvml
import pytest
from tritonclient.utils import InferenceServerException

from tests.backends.contract.client import Client, assert_same
from tests.backends.contract.forms import FORMS
from tests.backends.contract.repository import Made
from tests.support.server import Server

pytestmark = pytest.mark.gpu

_CUDA_BUILDS = {"tensorflow": {"tensorflow"}, "jax": {"jax-cuda12-plugin", "jax-cuda13-plugin"}}


def used_shares():
    """Of each GPU's memory."""
    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [memory.used / memory.total for memory in map(pynvml.nvmlDeviceGetMemoryInfo, handles)]
    finally:
        pynvml.nvmlShutdown()


@pytest.mark.parametrize("form", [form for form in FORMS if form.backend in _CUDA_BUILDS], ids=lambda form: form.name)
def test_a_gpu_instance_gives_the_cpus_answers_and_leaves_room_for_others(form, tmp_path, launcher_flag):
    installed = {distribution.name.lower().replace("_", "-") for distribution in distributions()}
    if not installed & _CUDA_BUILDS[form.backend] or f"{form.backend}-cpu" in installed:
        pytest.skip(f"{form.backend} is not installed with CUDA: see docs/reference/backends.md")
    made = Made(tmp_path / "made", [form])
    made.add(tmp_path / "repository", form, kind="GPU")
    before = used_shares()
    with (
        Server(tmp_path / "repository", launcher_flag) as server,
        Client(server.grpc_url) as client,
    ):
        with pytest.raises(InferenceServerException):
            client.run(form.name, form.refused(form))
        for inputs, answer in made.cases(form):
            assert_same(client.run(form.name, inputs), answer)
        growth = [now - then for now, then in zip(used_shares(), before, strict=True)]
        assert 0 < max(growth) < 0.5
