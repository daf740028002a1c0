import numpy as np
import pytest

from trimaran.gateway.outputs import Classes, classify
from trimaran.model.tensor import from_array, to_array


@pytest.mark.parametrize("count", [1, 3, 19, 20, 21])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_classes_are_those_of_a_stable_sort_with_nan_last(dtype, count):
    rows = np.random.default_rng(0).integers(0, 6, (8, 20)).astype(dtype)
    if dtype is np.float32:
        rows[rows == 2] = rows[0, 1:] = np.nan
    classes = to_array(classify(from_array("X", rows), Classes(count, (), is_batched=True)))
    indexes = [[int(entry.split(b":")[1]) for entry in row] for row in classes]
    assert indexes == np.argsort(-rows.astype(float), kind="stable")[:, :count].tolist()
