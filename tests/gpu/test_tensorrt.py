"""Real engines, built for the first GPU, through a real server."""

import pytest

from tests.backends.tensorrt.served import FLAGS, ServedEngines, write_repository
from tests.support.server import Server
from trimaran import cuda

pytestmark = pytest.mark.gpu


def build(network):
    import tensorrt  # noqa: PLC0415 (this file is collected on hosts without it)

    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    builder = tensorrt.Builder(logger)
    definition = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(definition, logger)
    assert parser.parse(network.onnx), [str(parser.get_error(index)) for index in range(parser.num_errors)]
    config = builder.create_builder_config()
    for bounds_by_input in network.profiles:
        profile = builder.create_optimization_profile()
        for name, bounds in bounds_by_input.items():
            set_bounds = profile.set_shape_input if name in network.shape_tensors else profile.set_shape
            set_bounds(name, *map(list, bounds))
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(definition, config)
    assert plan is not None, "TensorRT could not build the engine"
    return bytes(plan)


@pytest.fixture(scope="module")
def server(tmp_path_factory, launcher_flag):
    repository, device = tmp_path_factory.mktemp("repository"), cuda.Device(0)
    device.select()
    write_repository(repository, build, device.compute_capability)
    with Server(repository, *FLAGS, launcher_flag) as server:
        yield server


class TestOnGpu(ServedEngines):
    pass
