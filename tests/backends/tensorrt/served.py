"""What a server must do with TensorRT engines. The same tests run on the fakes and, from tests/gpu, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.backends.tensorrt.engines import ADD_SUB, EXPAND, NONZERO

FLAGS = ("--exit-on-error=false", "--strict-readiness=false")
ONE_GPU = "kind: KIND_GPU gpus: [0]"


def write_repository(folder, build, compute_capability):
    """`build` turns a network into a plan."""
    add_sub = build(ADD_SUB)
    graphs = f"""
        instance_group {{ {ONE_GPU} count: 2 profile: ["0", "1"] }}
        optimization {{ cuda {{ graphs: true }} priority: PRIORITY_MAX }}
        cc_model_filenames {{ key: "{compute_capability}" value: "own.plan" }}
    """
    for name, filename, plan, config in (
        ("plain", "model.plan", add_sub, None),
        ("graphs", "own.plan", add_sub, graphs),
        ("expand", "model.plan", build(EXPAND), f"max_batch_size: 4 instance_group {{ {ONE_GPU} }}"),
        ("nonzero", "model.plan", build(NONZERO), f"instance_group {{ {ONE_GPU} }}"),
        ("cut_short", "model.plan", add_sub[:40], ""),
    ):
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1" / filename).write_bytes(plan)
        if config is not None:
            (folder / name / "config.pbtxt").write_text(f'platform: "tensorrt_plan" {config}')


def infer(server, model, **arrays):
    inputs = [
        grpcclient.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        result = client.infer(model, inputs)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def assert_adds_and_subtracts(server, model, shape):
    a, b = np.random.default_rng().integers(-999, 999, (2, *shape)).astype(np.float32)
    outputs = infer(server, model, A=a, B=b)
    assert_array_equal(outputs["SUM"], a + b, strict=True)
    assert_array_equal(outputs["DIFFERENCE"], a - b, strict=True)


class ServedEngines:
    """A subclass provides the fixture `server`."""

    def test_an_engine_needs_no_config(self, server):
        config = server.json("/v2/models/plain/config")
        assert (config["platform"], config["max_batch_size"]) == ("tensorrt_plan", 4)
        assert_adds_and_subtracts(server, "plain", (3, 5))

    def test_a_shape_outside_the_profile_is_refused(self, server):
        with pytest.raises(InferenceServerException, match="dimension 1 to be between 1 and 8 but received 9"):
            assert_adds_and_subtracts(server, "plain", (1, 9))
        assert_adds_and_subtracts(server, "plain", (1, 8))

    def test_concurrent_requests_over_profiles_graphs_and_instances(self, server):
        shapes = [(1, 4), (2, 4), (3, 16), (5, 16), (1, 7), (8, 10_000)] * 6
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda shape: assert_adds_and_subtracts(server, "graphs", shape), shapes))
        assert "without a CUDA graph" not in server.log

    @pytest.mark.parametrize("sends_batch_size", [True, False])
    def test_shape_tensors(self, server, sends_batch_size):
        def check(rows, shape):
            x = np.random.default_rng().random((rows, 1, 1), np.float32)
            outputs = infer(server, "expand", X=x, SHAPE=np.array((rows, *shape) if sends_batch_size else shape))
            assert_array_equal(outputs["Y"], np.broadcast_to(x, (rows, *shape)), strict=True)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, [1, 2, 1] * 4, [(2, 3), (8, 1)] * 6))

    def test_outputs_whose_shapes_depend_on_the_data(self, server):
        for x in ([0, 1, 0, 2], [0, 0], [1] * 1000, [3]):
            outputs = infer(server, "nonzero", X=np.array(x, np.float32))
            assert_array_equal(outputs["WHERE"], np.argwhere(x), strict=True)

    def test_a_broken_file_fails_its_model_alone(self, server):
        models = {model["name"]: model for model in server.json("/v2/repository/index", {})}
        assert "unable to create TensorRT engine from 'model.plan'" in models.pop("cut_short")["reason"]
        assert {model["state"] for model in models.values()} == {"READY"}
