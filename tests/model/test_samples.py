import numpy as np
import pytest

from trimaran.model.errors import ServingError
from trimaran.model.samples import difference, sample_tensor
from trimaran.model.settings import Sample
from trimaran.model.signature import TensorSpec
from trimaran.model.tensor import from_array, to_array


def tensor(values, shape, datatype="FP32", dims=(-1, 2)):
    return sample_tensor("T", Sample(values, shape), TensorSpec(datatype, dims, dims, False, True))


@pytest.mark.parametrize(
    ("values", "shape", "datatype", "expected"),
    [
        (["1", "2.5"], [2], "FP32", [[1, 2.5]]),
        (["1e3", "-.inf"], [1, 2], "BF16", [[1000, -np.inf]]),
        (["7"], [], "INT8", [[7, 7]]),
        (["18446744073709551615"], [2, 2], "UINT64", [[2**64 - 1] * 2] * 2),
        (["True", "0"], [2], "BOOL", [[True, False]]),
        (["007", " né "], [2], "BYTES", [[b"007", " né ".encode()]]),
    ],
)
def test_text_takes_its_tensors_type_and_batch_dimension(values, shape, datatype, expected):
    made = tensor(values, shape, datatype)
    assert (made.datatype, to_array(made).tolist()) == (datatype, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "phrase"),
    [
        ([1000.9, 0.0009], ["1000", "0"], ""),
        ([1001.1, 0], ["1000", "0"], "1001.1 at element 0, not 1000.0"),
        ([1000, 0.0011], ["1000", "0"], "at element 1"),
        ([np.nan, np.inf], [".nan", ".inf"], ""),
        ([np.nan, 0], ["0", "0"], "has nan"),
        ([1e30, 0], [".inf", "0"], "not inf"),
        ([1, 2, 3], ["1", "2"], "is FP32[1,3], not FP32[1,2]"),
    ],
)
def test_floats_agree_within_the_tolerance(actual, expected, phrase):
    found = difference(from_array("T", np.array([actual], np.float32)), tensor(expected, [2]), 0.001)
    assert phrase in found
    assert bool(found) == bool(phrase)


@pytest.mark.parametrize(("text", "datatype"), [("70000", "FP16"), ("-1e39", "BF16"), ("1e999", "FP64")])
def test_a_number_that_is_too_large_does_not_become_infinity(text, datatype):
    with pytest.raises(ServingError, match=f"not a value of type {datatype}"):
        tensor([text], [], datatype)


def test_integers_must_be_equal():
    assert difference(tensor(["100001"], [2], "INT32"), tensor(["100000"], [2], "INT32"), 0.1)
