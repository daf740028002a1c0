import numpy as np
import pytest
from onnx import TensorProto

from tests.backends.onnx_models import execute, load, node, save, tensor
from trimaran.backends.ragged import RaggedLayout
from trimaran.model.errors import ServingError
from trimaran.model.request import Request
from trimaran.model.tensor import from_array

RAGGED = """
max_batch_size: 8
input {name: "X" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true}
output [{name: "Y" data_type: TYPE_FP32 dims: -1}, {name: "END" data_type: TYPE_INT32 dims: 1 reshape {}}]
batch_input {kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "INDEX" data_type: TYPE_INT32 source_input: "X"}
batch_output {kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "Y" source_input: "X"}
"""


def ragged_model(folder, operation):
    inputs = [tensor("X", ["elements"]), tensor("INDEX", ["n"], TensorProto.INT32)]
    outputs = [tensor("Y", ["results"]), tensor("END", ["n"], TensorProto.INT32)]
    save(folder, [operation, node("Identity", "INDEX", "END")], inputs, outputs)
    return load(folder, RAGGED)


def batch_input(kind):
    entry = {"kind": kind, "target_name": ["T"], "data_type": "TYPE_INT32", "source_input": ["X"]}
    return RaggedLayout({"input": [], "output": [], "batch_input": [entry]})


def test_requests_of_different_lengths_share_a_run(tmp_path):
    rows = [np.arange(length, dtype=np.float32)[None] for length in (3, 0, 5)]
    results = execute(ragged_model(tmp_path, node("Neg", "X", "Y")), *({"X": row} for row in rows))
    assert [result["Y"].tolist() for result in results] == [(-row).tolist() for row in rows]
    assert [result["END"].tolist() for result in results] == [[3], [3], [8]]


def test_a_batch_output_of_the_wrong_size(tmp_path):
    backend = ragged_model(tmp_path, node("Concat", "X X", "Y", axis=0))
    with pytest.raises(ServingError, match="batch output 'Y' has 6 elements, but the shapes of input 'X' call for 3"):
        execute(backend, {"X": np.ones((1, 3), np.float32)})


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("BATCH_ELEMENT_COUNT", [6, 4]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT", [6, 10]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 6, 10]),
        ("BATCH_MAX_ELEMENT_COUNT_AS_SHAPE", [0] * 6),
        ("BATCH_ITEM_SHAPE", [[3, 1], [3, 1], [2, 2]]),
        ("BATCH_ITEM_SHAPE_FLATTEN", [3, 1, 3, 1, 2, 2]),
    ],
)
def test_batch_inputs(kind, expected):
    requests = [Request([from_array("X", np.zeros(shape))], []) for shape in ((2, 3, 1), (1, 2, 2))]
    array = batch_input(kind).batch_inputs(requests)["T"]
    assert (array.tolist(), array.dtype) == (expected, np.int32)


def test_a_source_input_that_was_not_sent():
    with pytest.raises(ServingError, match="input 'X' must be sent"):
        batch_input("BATCH_ELEMENT_COUNT").batch_inputs([Request([], [])])
