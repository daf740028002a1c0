"""Each rule names the file, the line, the field and the fix."""

import pytest

from tests.repository.config.mistakes import (
    MISTAKES,
    STATE,
    WARNINGS,
    ZEROS,
    dynamic,
    initial_state,
    warmup,
    with_input,
)
from tests.repository.config.models import (
    BATCHED,
    PLAIN,
    X,
    Y,
    assert_says,
    ensemble,
    load,
    python_model,
    refusal,
    spread,
    step,
)
from trimaran.repository.config.unsupported import UNSUPPORTED_FIELDS
from trimaran.wire.proto.model_config_pb2 import ModelConfig


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_an_error(tmp_path, mistake):
    text, line = spread(mistake.config)
    message = refusal(python_model(tmp_path / "m", text, mistake.files))
    assert_says(message, f"m/config.pbtxt{line}: {mistake.field}", mistake.phrase, mistake.fix)


@pytest.mark.parametrize("mistake", WARNINGS.values(), ids=WARNINGS)
def test_a_warning(tmp_path, mistake):
    text, line = spread(mistake.config)
    [warning] = load(python_model(tmp_path / "m", text, mistake.files)).warnings
    assert_says(warning, f"m/config.pbtxt{line}: {mistake.field}", mistake.phrase, mistake.fix)


VALID = {
    "scalar in a batch": with_input("dims: [1] reshape {}", "max_batch_size: 8"),
    "reshape around a -1": with_input("dims: [2, 3, -1, 4] reshape { shape: [6, -1, 2, 2] }"),
    "image": with_input("dims: [3, 8, 8] format: FORMAT_NCHW"),
    "variable dimension of one tensor": with_input("dims: [-1, 4]", "max_batch_size: 8"),
    "an output named as an input": PLAIN.replace('"Y"', '"X"'),
    "largest preferred size": dynamic("preferred_batch_size: [1, 8]"),
    "ordering with one level": dynamic("priority_levels: 1 default_priority_level: 1 preserve_ordering: true"),
    "initial state file": initial_state('name: "i" data_type: TYPE_INT32 dims: [2] data_file: "s"'),
    "state alone": f"{BATCHED} sequence_batching {{ state {{ {STATE} }} }}",
    "warm-up without batching": warmup(ZEROS, PLAIN),
    "warm-up without an optional input": warmup(ZEROS, BATCHED + X.replace('"X"', '"Z" optional: true')),
    "warm-up strings": warmup(
        'data_type: TYPE_STRING dims: [4] input_data_file: "x"', BATCHED.replace("FP32", "STRING")
    ),
    "Triton's own runtime": PLAIN + 'runtime: "libtriton_python.so"',
    "steps in any order": ensemble(step("plain", "X=a", "Y=Y"), step("plain", "X=X", "Y=a")),
    "a step of version 0": ensemble(step("plain", "X=X", "Y=Y", "model_version: 0")),
    "an output that a step reads": ensemble(
        step("plain", "X=X", "Y=Y"), step("plain", "X=Y", "Y=Z"), head=X + Y + Y.replace('"Y"', '"Z"')
    ),
}


@pytest.mark.parametrize("config", VALID.values(), ids=VALID)
def test_a_config_on_the_right_side_of_a_rule(tmp_path, config):
    files = {"initial_state/s": bytes(8), "warmup/x": b"\2\0\0\0hi" * 4}
    assert load(python_model(tmp_path / "m", spread(config)[0], files)).warnings == []


@pytest.mark.parametrize("entry", UNSUPPORTED_FIELDS, ids=lambda entry: entry.field)
def test_an_unsupported_field_is_in_the_schema(entry):
    message = ModelConfig.DESCRIPTOR
    for name in entry.field.split("."):
        if not message.GetOptions().map_entry:
            assert name in message.fields_by_name
            message = message.fields_by_name[name].message_type


def test_a_users_text_stays_on_one_line(tmp_path):
    message = refusal(python_model(tmp_path / "m", PLAIN + r'name: "a\nERROR \033[2J"'))
    assert r"'a\nERROR \x1b[2J'" in message
