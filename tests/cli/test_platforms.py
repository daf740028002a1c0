"""The variables with which SageMaker and Vertex AI start a container."""

import argparse

import pytest

from trimaran.cli import flags
from trimaran.model.errors import ServingError


@pytest.fixture
def options(monkeypatch):
    def parse(*given, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        parser = argparse.ArgumentParser()
        flags.add_arguments(parser)
        return flags.server_options(parser.parse_args(given))[0]

    return parse


def ports(options):
    main = {"http": options.http_listener, "grpc": options.grpc_listener, "metrics": options.metrics_listener}
    return {name: listener.port for name, listener in (main | options.extra_listeners).items() if listener}


def test_sagemaker_with_one_model(options):
    found = options(
        SAGEMAKER_TRITON_DEFAULT_MODEL_NAME="resnet",
        SAGEMAKER_BIND_TO_PORT="9001",
        SAGEMAKER_SAFE_PORT_RANGE="9000-9999",
        SAGEMAKER_TRITON_ADDITIONAL_ARGS="--exit-timeout-secs 7 --log-verbose=2 --allow-openai",
    )
    assert (found.repositories, found.startup_models, ports(found)) == (
        ["/opt/ml/model"],
        ["resnet"],
        {"sagemaker": 9001},
    )
    assert (found.sagemaker.default_model, found.sagemaker.ping_mode) == ("resnet", "ready")
    assert (found.exit_timeout_s, found.log.log_verbose_level, found.allow_openai) == (7, 2, True)
    assert not found.sagemaker.trusted_folder


def test_sagemaker_with_many(options):
    found = options(SAGEMAKER_MULTI_MODEL="true")
    assert (found.repositories, ports(found), found.sagemaker.ping_mode) == ([], {"sagemaker": 8080}, "live")
    assert found.sagemaker_repository
    assert found.sagemaker.trusted_folder == "/opt/ml/models"


def test_sagemakers_variables_open_no_port_beside_a_repository(options):
    assert "sagemaker" not in ports(options("--model-repository=/m", SAGEMAKER_TRITON_DEFAULT_MODEL_NAME="resnet"))


def test_vertex_ai(options):
    found = options(AIP_MODE="PREDICTION", AIP_HTTP_PORT="7080", AIP_STORAGE_URI="gs://bucket/models")
    assert (found.repositories, ports(found)) == (["gs://bucket/models"], {"metrics": 8002, "vertex-ai": 7080})
    found = options("--model-repository=/m", "--vertex-ai-port=7081", "--allow-http=true")
    assert (found.repositories, ports(found)) == (["/m"], {"http": 8000, "metrics": 8002, "vertex-ai": 7081})


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"SAGEMAKER_TRITON_PING_MODE": "alive"}, "expected ready or live"),
        ({"SAGEMAKER_TRITON_ADDITIONAL_ARGS": "--log-verbos=1"}, "did you mean '--log-verbose'"),
        ({"SAGEMAKER_TRITON_ADDITIONAL_ARGS": "'"}, "SAGEMAKER_TRITON_ADDITIONAL_ARGS"),
        ({"AIP_MODE": "PREDICTION", "AIP_STORAGE_URI": "/m", "AIP_HEALTH_ROUTE": "health"}, "starts with a slash"),
    ],
)
def test_a_bad_variable(options, variables, phrase):
    with pytest.raises(ServingError, match=phrase):
        options(SAGEMAKER_MULTI_MODEL="true", **variables)
