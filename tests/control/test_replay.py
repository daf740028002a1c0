from types import SimpleNamespace

import pytest
from google.protobuf import text_format

from trimaran.control.catalog import may_replay
from trimaran.model.errors import ServingError
from trimaran.repository.config.settings import parse_settings
from trimaran.repository.config.settings_rules import check_settings
from trimaran.wire.proto.model_config_pb2 import ModelConfig

ENSEMBLE = 'platform: "ensemble" ensemble_scheduling { step { model_name: "a" } }'
SEQUENCES = 'backend: "onnxruntime" sequence_batching {}'


def read(config_text, settings_text):
    config = text_format.Parse(config_text, ModelConfig())
    settings, root = parse_settings(settings_text, "trimaran.yaml")
    check_settings(settings, config, root)
    return config, settings


@pytest.mark.parametrize(
    ("config", "file", "settings", "expected"),
    [
        ('backend: "onnxruntime"', "model.onnx", "", True),
        ('backend: "onnxruntime"', "model.onnx", "replay: false", False),
        ('backend: "pytorch"', "model.pt", "", False),
        ('backend: "pytorch"', "model.pt", "replay: true", True),
        ('backend: "tensorflow"', "model.savedmodel", "", False),
        ('backend: "pytorch"', "model.py", "", False),
        ('backend: "pytorch" default_model_filename: "net.py"', "net.py", "", False),
        ('backend: "python"', "model.py", "", False),
        ('backend: "python"', "model.py", "replay:", False),
        ('backend: "python"', "model.py", "replay: Yes\r\n", True),
        (SEQUENCES, "model.onnx", "", False),
        (ENSEMBLE, "none", "", True),
        (ENSEMBLE, "none", "replay: false", False),
    ],
)
def test_replay_is_on_where_no_user_code_runs_unless_the_model_says(tmp_path, config, file, settings, expected):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / file).touch()
    config, settings = read(config, settings)
    assert may_replay(SimpleNamespace(config=config, settings=settings, folder=tmp_path, version=1)) is expected


@pytest.mark.parametrize(
    ("config", "settings", "error"),
    [
        (SEQUENCES, "replay: true", "never replayed"),
        (ENSEMBLE, "replay: true", "set this for its steps"),
        (ENSEMBLE, "execution_timeout_ms: 5", "set this for its steps"),
        ("", "replay: twice", "expected true or false"),
        ("", "execution_timeout_ms: 5s", "without a unit"),
        ("", "execution_timeout_ms: 0", "above 0"),
    ],
)
def test_a_setting_that_cannot_hold_is_an_error(config, settings, error):
    with pytest.raises(ServingError, match=error):
        read(config, settings)
