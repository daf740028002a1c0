import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

from tests.backends.onnx_models import load, node, save, tensor
from trimaran.model.errors import CANCELLED
from trimaran.model.request import Request, Response, failed
from trimaran.model.settings import PaddedInput, PaddedOutput, Padding
from trimaran.model.tensor import from_array, to_array
from trimaran.worker.padding import Padder


def padded(*arrays, value=0, axis=0):
    padder = Padder(Padding({"X": PaddedInput(axis, value)}, {"Y": PaddedOutput(axis)}))
    requests = [Request([from_array("X", x)], [], call, rows=len(x)) for call, x in enumerate(arrays, 1)]
    padder.pad(requests)
    return padder, requests


def response(call, final=True, **arrays):
    return Response(call, [from_array(name, array) for name, array in arrays.items()], final)


@pytest.mark.parametrize("dtype, value", [(np.int64, 2**62 + 1), (np.float16, -np.inf), (np.bool_, 1)])
def test_inputs_are_padded_with_the_stated_value(dtype, value):
    _, requests = padded(np.zeros((1, 1), dtype), np.zeros((1, 3), dtype), np.zeros((1, 0), dtype), value=value)
    assert [to_array(each.inputs[0]).tolist() for each in requests] == [[[0, value, value]], [[0] * 3], [[value] * 3]]


def test_only_the_named_outputs_are_trimmed_and_strings_too():
    padder, _ = padded(np.ones((1, 1)), np.ones((1, 2)))
    words = np.array([[b"a", b"b"]], object)
    trimmed, untouched = padder.trim(response(1, Y=words, Z=words)).outputs
    assert (to_array(trimmed).tolist(), to_array(untouched).tolist()) == ([[b"a"]], [[b"a", b"b"]])


def test_every_response_of_a_stream_is_trimmed_and_the_last_leaves_nothing_behind():
    padder, _ = padded(np.ones((1, 1)), np.ones((1, 2)))
    for final in (False, False, True):
        assert padder.trim(response(1, final, Y=np.ones((1, 2)))).outputs[0].shape == (1, 1)
    assert padder.trim(failed(2, CANCELLED)).failure == CANCELLED
    assert not padder._lengths


@pytest.mark.parametrize("shape", [(1, 5), (1,)])
def test_an_output_of_another_length_is_an_error_even_with_nothing_to_trim(shape):
    padder, _ = padded(np.ones((1, 2)))
    trimmed = padder.trim(response(1, Y=np.ones(shape)))
    assert trimmed.outputs is None
    assert "cannot be trimmed; remove it from padding.outputs" in trimmed.failure.message


@pytest.mark.parametrize("seed", range(20))
def test_every_request_gets_its_own_rows(tmp_path, seed):
    shape = ["rows", "height", "width"]
    save(tmp_path, [node("Neg", "X", "Y")], [tensor("X", shape, TensorProto.FLOAT)], [tensor("Y", shape)])
    chance, values = random.Random(seed), np.random.default_rng(seed)
    axis, other = chance.randint(0, 1), chance.choice([1, 3, 3000])  # the last makes bulk payloads
    arrays = []
    for _ in range(chance.randint(1, 6)):
        dims = [other, other]
        dims[axis] = chance.randint(0, 9)
        arrays.append(values.random((chance.randint(1, 3), *dims), np.float32))

    padder, requests = padded(*arrays, axis=axis)
    for array, answer in zip(arrays, load(tmp_path).execute(requests), strict=True):
        assert_array_equal(to_array(padder.trim(answer).outputs[0]), -array)
