"""`probe`, `traffic` and `canary`, as `trimaran check` judges them."""

import argparse

import pytest

from trimaran.cli.commands import check

CONFIG = """
backend: "python"  max_batch_size: 4  version_policy { all {} }
input { name: "X" data_type: TYPE_INT8 dims: [2] }
output { name: "Y" data_type: TYPE_FP32 dims: [2] }
"""


@pytest.fixture
def checked(tmp_path, capsys):
    def run(settings, more_config=""):
        for version in "12":
            (tmp_path / "m" / version).mkdir(parents=True)
            (tmp_path / "m" / version / "model.py").write_text("class TritonPythonModel: pass")
        (tmp_path / "m/config.pbtxt").write_text(CONFIG + more_config)
        (tmp_path / "m/trimaran.yaml").write_bytes(settings.encode())
        parser = argparse.ArgumentParser()
        check.add_arguments(parser)
        return check.run(parser.parse_args([str(tmp_path)])), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "settings",
    [
        "probe: {inputs: {X: [1, 2]}, expect: {Y: [[0.5, .nan]]}, tolerance: 1e-3, max_latency_ms: 5, every_s: 1}",
        "probe: {inputs: {X: {shape: [4, 2], values: 0}}}",
        "\ufefftraffic:\r\n  weights:\r\n    '1': 90\r\n    2: 10\r\n  sticky_header: X-User\r\n",
        "traffic: {shadow: {version: 2, share: 0.1}}",
        "canary: {}",
        "canary: {steps: [0.5, 100], step_s: 1, min_requests: 1, max_error_rate: 0, max_latency_ratio: 1}",
    ],
)
def test_good_settings(checked, settings):
    status, printed = checked(settings)
    assert status == 0, printed


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ("probe: {every_s: 1}", "must specify 'inputs'"),
        ("probe: {inputs: {x: [1, 2]}}", "no such tensor"),
        ("probe: {inputs: {X: [1, 2, 3]}}", "Expected [-1,2], got [1,3]"),
        ("probe: {inputs: {X: [1, 200]}}", "'200' is not a value of type INT8"),
        ("probe: {inputs: {X: [[1, 2], [3]]}}", "differ in length"),
        ("probe: {inputs: {X: [[1, 2], 3]}}", "expected a list"),
        ("probe: {inputs: {X: &a [*a]}}", "too large"),
        ("probe: {inputs: {X: {shape: [5, 2], values: 0}}}", "batch-size must be <= 4"),
        ("probe: {inputs: {X: {shape: [2, 2], values: [1, 2]}}}", "2 values do not fill [2,2]"),
        ("probe: {inputs: {X: {shape: [99999, 99999], values: 0}}}", "has more"),
        ("probe: {inputs: {X: {data: [1, 2]}}}", "'shape' and 'values'"),
        ("probe: {inputs: {X: 1}, expect: {Y: [1, 2, 3]}}", "can never be [1,3]"),
        ("probe: {inputs: {X: 1}, every_s: 10s}", "without a unit"),
        ("traffic: {weights: {1: 0, 2: 0}}", "every weight is 0"),
        ("traffic: {weights: {1: -1}}", "0 or more"),
        ("traffic: {weights: {v1: 1}}", "the number of a version"),
        ("traffic: {weights: {1: 1, 3: 1}}", "version 3 is not served, only 1, 2"),
        ("traffic: {sticky_header: 'x-user: bob'}", "not the name of a header"),
        ("traffic: {shadow: {version: 3}}", "version 3 is not served"),
        ("traffic: {shadow: {version: 2, share: 10}}", "from 0 to 1"),
        ("traffic: {weights: {2: 1}, shadow: {version: 2}}", "takes real traffic"),
        ("canary: {steps: [50, 25]}", "rising percentages"),
        ("canary: {steps: [5%]}", "without a % sign"),
        ("canary: {steps: 5}", "expected a list"),
        ("canary: {}\ntraffic: {weights: {1: 1}}", "sets the weights itself"),
    ],
)
def test_mistakes(checked, settings, phrase):
    status, printed = checked(settings)
    assert status == 1
    assert phrase in printed
    assert "trimaran.yaml:1" in printed


def test_sequences_are_not_shadowed(checked):
    assert "middle of a sequence" in checked("traffic: {shadow: {version: 2}}", "sequence_batching {}")[1]
