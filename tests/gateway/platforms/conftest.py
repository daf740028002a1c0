"""One server with every platform's API on."""

import pytest

from tests.gateway.platforms.serving import HEALTH_ROUTE, MODELS, PREDICT_ROUTE, Api, write_model
from tests.support.server import Server, free_ports


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("platforms")
    for name in MODELS:
        write_model(repository / name, name)
    (repository / "half_plus_three" / "1").rename(repository / "half_plus_three" / "123")
    sagemaker_port, vertex_port = free_ports(2)
    flags = [f"--allow-{api}=true" for api in ("sagemaker", "tfserving", "torchserve", "openai", "http", "grpc")]
    flags += ["--model-control-mode=explicit", "--load-model=*", "--vertex-ai-default-model=double"]
    flags += ["--allow-remote-uploads"]
    variables = {
        "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "double",
        "SAGEMAKER_BIND_TO_PORT": str(sagemaker_port),
        "AIP_MODE": "PREDICTION",
        "AIP_HTTP_PORT": str(vertex_port),
        "AIP_PREDICT_ROUTE": PREDICT_ROUTE,
        "AIP_HEALTH_ROUTE": HEALTH_ROUTE,
    }
    with Server(repository, *flags, env=variables) as running:
        running.main, running.sagemaker, running.vertex = map(Api, (running.http_port, sagemaker_port, vertex_port))
        yield running
