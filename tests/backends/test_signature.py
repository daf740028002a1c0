import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.backends.onnx_models import complete, execute, load, node, save, save_add_sub, tensor
from trimaran.model.batch_axis import runs_whole_requests
from trimaran.model.errors import ServingError


def dims(config, role):
    return {entry["name"]: entry["dims"] for entry in config[role]}


def test_a_first_axis_that_only_looks_like_a_batch_gets_no_batcher(tmp_path):
    save_add_sub(tmp_path, ("batch", "length", 3))
    config = complete(tmp_path)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (4, False)
    assert runs_whole_requests(config)
    assert dims(config, "input") == {"A": [-1, 3], "B": [-1, 3]}
    assert config["output"][0] == {"name": "SUM", "data_type": "TYPE_FP32", "dims": [-1, 3]}


@pytest.mark.parametrize(
    ("shape", "text", "options", "max_batch_size", "whole", "expected_dims"),
    [
        (("n", 2), "", {"default-max-batch-size": "16"}, 16, True, [2]),
        (("n", 2), "", {"default-max-batch-size": "1"}, 1, True, [2]),
        (("n", 2), "", {"default-max-batch-size": "0"}, 0, False, [-1, 2]),
        (("n", 2), "max_batch_size: 8", {}, 8, False, [2]),
        (("n", 2), "dynamic_batching {}", {}, 4, False, [2]),
        (("n", 2), "sequence_batching {}", {}, 4, False, [2]),
        (("n", 2), 'input {name: "A" dims: [-1, 2]}', {}, 0, False, [-1, 2]),
        (("n", 2), 'input {name: "A" dims: [2]}', {}, 4, True, [2]),
        ((3, 2), "", {}, 0, False, [3, 2]),
    ],
)
def test_batching(tmp_path, shape, text, options, max_batch_size, whole, expected_dims):
    save_add_sub(tmp_path, shape)
    config = complete(tmp_path, text, **options)
    assert (config["max_batch_size"], runs_whole_requests(config)) == (max_batch_size, whole)
    assert ("dynamic_batching" in config) == ("dynamic_batching" in text)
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


@pytest.mark.parametrize(
    ("operator", "axis", "is_batch"),
    [("Neg", "n", True), ("Neg", None, True), ("Neg", "unk__7", True), ("Neg", "m", False), ("Unique", None, False)],
)
def test_an_output_is_cut_by_rows_only_if_the_file_leaves_no_doubt(tmp_path, operator, axis, is_batch):
    save(tmp_path, [node(operator, "X", "Y")], [tensor("X", ["n"])], [tensor("Y", [axis])])
    assert complete(tmp_path, "dynamic_batching {}")["max_batch_size"] == (4 if is_batch else 0)
    assert complete(tmp_path, 'max_batch_size: 8 output {name: "Y" dims: 1 reshape {}}')["max_batch_size"] == 8
    if not is_batch:
        with pytest.raises(ServingError, match=r"first dimension of output 'Y' is .* set max_batch_size to 0"):
            complete(tmp_path, "max_batch_size: 8")


def test_an_unknown_rank_is_not_taken_for_a_scalar(tmp_path):
    save(tmp_path, [node("Neg", "X", "Y")], [tensor("X", None)], [tensor("Y", None)])
    with pytest.raises(ServingError, match="does not give the rank of input 'X': write its dims"):
        complete(tmp_path)
    assert execute(load(tmp_path, 'input {name: "X" dims: 1}'), {"X": np.float32([2])})[0]["Y"].tolist() == [-2]


def test_an_output_that_is_no_tensor_is_left_out_only_by_the_config(tmp_path):
    sequence = helper.make_tensor_sequence_value_info("LIST", TensorProto.FLOAT, None)
    nodes = [node("SequenceConstruct", "X", "LIST"), node("Neg", "X", "Y")]
    save(tmp_path, nodes, [tensor("X", ["n", 2])], [sequence, tensor("Y", ["n", 2])])
    assert dims(complete(tmp_path, 'output {name: "Y"}'), "output") == {"Y": [2]}
    with pytest.raises(ServingError, match=r"'LIST' is a seq\(tensor\(float\)\), .* list only the others .* \(Y\)"):
        complete(tmp_path)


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
