"""What is filled in for a config that leaves it out. The GPUs here are only numbers."""

import pytest

from tests.repository.config.models import BATCHED, PLAIN, X, Y, assert_says, load, python_model, refusal, write
from trimaran.wire.config_json import config_to_dict


def groups(loaded):
    shown = config_to_dict(loaded.config)["instance_group"]
    return [(group["name"], group["kind"], group["count"], group["gpus"]) for group in shown]


@pytest.mark.parametrize(
    ("name", "config", "file", "expected"),
    [
        ("m", 'backend: "onnxruntime"', "model.onnx", ("onnxruntime", "onnxruntime_onnx")),
        ("m", 'platform: "onnxruntime_onnx"', "model.onnx", ("onnxruntime", "onnxruntime_onnx")),
        ("m", 'backend: "onnxruntime" platform: "onnxruntime_onnx"', "model.onnx", ("onnxruntime", "onnxruntime_onnx")),
        ("m", "", "model.onnx", ("onnxruntime", "onnxruntime_onnx")),
        ("m", 'name: "m"', "model.py", ("python", "")),
        ("m.python", 'default_model_filename: "main.py"', "main.py", ("python", "")),
    ],
)
def test_the_backend_comes_from_the_config_the_files_or_the_name(tmp_path, name, config, file, expected):
    final = load(write(tmp_path / name, {"config.pbtxt": config + X + Y, f"1/{file}": ""})).config
    assert (final.name, final.backend, final.platform, final.default_model_filename) == (name, *expected, file)


def test_tritons_defaults_are_written_out(tmp_path):
    dynamic = load(python_model(tmp_path / "d", BATCHED + "dynamic_batching {}")).config
    assert dynamic.version_policy.latest.num_versions == 1
    assert dynamic.optimization.input_pinned_memory.enable
    assert dynamic.dynamic_batching.preferred_batch_size == [8]
    assert not dynamic.HasField("sequence_batching")

    sequences = load(python_model(tmp_path / "s", BATCHED + "sequence_batching { oldest {} }")).config.sequence_batching
    assert (sequences.max_sequence_idle_microseconds, sequences.oldest.preferred_batch_size) == (1_000_000, [8])


@pytest.mark.parametrize(
    ("config", "gpu_ids", "expected"),
    [
        ("", (), [("m", "KIND_CPU", 1, [])]),
        ("", (0, 2), [("m", "KIND_GPU", 1, [0, 2])]),
        ("instance_group [{ count: 3 }, { name: 'b' }]", (), [("m_0", "KIND_CPU", 3, []), ("b", "KIND_CPU", 1, [])]),
        ("instance_group { gpus: 2 }", (0, 2), [("m_0", "KIND_GPU", 1, [2])]),
        ("instance_group { kind: KIND_MODEL }", (0,), [("m_0", "KIND_MODEL", 1, [])]),
    ],
)
def test_instance_groups_are_settled(tmp_path, config, gpu_ids, expected):
    assert groups(load(python_model(tmp_path / "m", PLAIN + config), gpu_ids=gpu_ids)) == expected


def test_onnx_gets_two_cpu_instances(tmp_path):
    folder = write(tmp_path / "m", {"config.pbtxt": X + Y + "instance_group { kind: KIND_CPU }", "1/model.onnx": ""})
    assert groups(load(folder)) == [("m_0", "KIND_CPU", 2, [])]


def test_a_gpu_model_runs_on_the_cpu_only_when_asked(tmp_path):
    folder = python_model(tmp_path / "m", PLAIN + "\ninstance_group { kind: KIND_GPU count: 2 gpus: [1] }")
    loaded = load(folder, gpu_models_on_cpu=True)
    assert groups(loaded) == [("m_0", "KIND_CPU", 2, [])]
    assert_says(*loaded.warnings, "m/config.pbtxt:2: instance_group[0].kind", "runs on the CPU")
    assert_says(refusal(folder, gpu_ids=(0,)), "m/config.pbtxt:2: instance_group[0].gpus", "gpu id 1", "are [0]")
