import numpy as np
import pytest

from trimaran.gateway.outputs import Classification, classify_outputs
from trimaran.model.tensor import from_array, to_array


@pytest.mark.parametrize("count", [1, 3, 19, 20, 21])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("row_count", [8, 2000])
def test_classes_are_those_of_a_stable_sort_with_nan_last(dtype, count, row_count):
    rows = np.random.default_rng(0).integers(0, 6, (row_count, 20)).astype(dtype)
    if dtype is np.float32:
        rows[rows == 2] = rows[0, 1:] = np.nan
    outputs = [from_array("X", rows)]
    list(classify_outputs(outputs, {"X": Classification(count, (), is_batched=True)}))
    classes = to_array(outputs[0])
    indexes = [[int(entry.split(b":")[1]) for entry in row] for row in classes]
    assert indexes == np.argsort(-rows.astype(float), kind="stable")[:, :count].tolist()
