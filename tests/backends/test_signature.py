import pytest
from onnx import TensorProto, helper

from tests.backends.onnx_models import complete, load, node, save, save_add_sub, tensor
from trimaran.model.errors import ServingError


def dims(config, role):
    return {entry["name"]: entry["dims"] for entry in config[role]}


def test_a_model_that_can_batch_gets_dynamic_batching(tmp_path):
    save_add_sub(tmp_path, ("batch", "length", 3))
    config = complete(tmp_path)
    assert (config["max_batch_size"], config["dynamic_batching"]) == (4, {})
    assert dims(config, "input") == {"A": [-1, 3], "B": [-1, 3]}
    assert config["output"][0] == {"name": "SUM", "data_type": "TYPE_FP32", "dims": [-1, 3]}


@pytest.mark.parametrize(
    ("shape", "text", "options", "max_batch_size", "dynamic", "expected_dims"),
    [
        (("n", 2), "", {"default-max-batch-size": "16"}, 16, True, [2]),
        (("n", 2), "", {"default-max-batch-size": "1"}, 1, False, [2]),
        (("n", 2), "", {"default-max-batch-size": "0"}, 0, False, [-1, 2]),
        (("n", 2), "max_batch_size: 8", {}, 8, True, [2]),
        (("n", 2), "sequence_batching {}", {}, 4, False, [2]),
        (("n", 2), 'input {name: "A" dims: [-1, 2]}', {}, 0, False, [-1, 2]),
        (("n", 2), 'input {name: "A" dims: [2]}', {}, 4, True, [2]),
        ((3, 2), "", {}, 0, False, [3, 2]),
    ],
)
def test_batching(tmp_path, shape, text, options, max_batch_size, dynamic, expected_dims):
    save_add_sub(tmp_path, shape)
    config = complete(tmp_path, text, **options)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (max_batch_size, dynamic)
    assert dims(config, "input") == {"A": expected_dims, "B": expected_dims}


def test_a_tensor_with_only_a_batch_dimension_is_reshaped(tmp_path):
    save_add_sub(tmp_path, ["batch"])
    assert complete(tmp_path)["input"][0] == {
        "name": "A",
        "data_type": "TYPE_FP32",
        "dims": [1],
        "reshape": {"shape": []},
    }


def test_what_is_given_is_kept(tmp_path):
    save_add_sub(tmp_path)
    config = complete(tmp_path, 'output {name: "SUM" label_filename: "l"} dynamic_batching {preferred_batch_size: 2}')
    assert [(entry["name"], entry["label_filename"], entry["dims"]) for entry in config["output"]] == [
        ("SUM", "l", [2])
    ]
    assert config["dynamic_batching"]["preferred_batch_size"] == [2]


def test_an_output_that_is_no_tensor_is_left_out(tmp_path):
    sequence = helper.make_tensor_sequence_value_info("LIST", TensorProto.FLOAT, None)
    nodes = [node("SequenceConstruct", "X", "LIST"), node("Neg", "X", "Y")]
    save(tmp_path, nodes, [tensor("X", ["n", 2])], [sequence, tensor("Y", ["n", 2])])
    assert dims(complete(tmp_path), "output") == {"Y": [2]}


@pytest.mark.parametrize(
    ("shape", "text", "message"),
    [
        (("n", 2), 'input {name: "C"}', "unexpected inference input 'C', allowed inputs are: A, B"),
        (("n", 2), 'output {name: "C"}', "unexpected inference output 'C'"),
        (
            ("n", 2),
            'input {name: "A" data_type: TYPE_INT8}',
            "datatype TYPE_INT8 for input 'A', model provides TYPE_FP32",
        ),
        (("n", 2), 'input {name: "A" dims: 3}', r"\(shape \[-1,2\]\) but the model configuration .*\[-1,3\]"),
        (("n", 2), 'max_batch_size: 8 input {name: "A" dims: [-1, 2]}', "leave it out of dims"),
        ((3, 2), "max_batch_size: 8", "does not support batching: the first dimension of input 'A'"),
        (("n", 2), 'max_batch_size: 8 input {name: "A" allow_ragged_batch: true}', "ragged input 'A'"),
        (("n", 2), 'sequence_batching {control_input {name: "START"}}', "unexpected inference input 'START'"),
    ],
)
def test_a_config_that_disagrees_with_the_model(tmp_path, shape, text, message):
    save_add_sub(tmp_path, shape)
    with pytest.raises(ServingError, match=message):
        load(tmp_path, text)
