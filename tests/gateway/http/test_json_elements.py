"""A tensor's elements to and from JSON."""

import json
from array import array

import numpy as np
import pytest

from trimaran.gateway.bodies.encoder import STEP_ELEMENTS
from trimaran.gateway.http.json_codec import encode_elements, encode_elements_in_steps, pack_elements
from trimaran.model.datatypes import ARRAY_CODES
from trimaran.model.errors import ServingError
from trimaran.model.tensor import from_array

EDGES = [
    sign * 2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)
]
NUMBERS = [*EDGES, 0, 0.1, -0.0, 1.0, 1e-46, 3.4028235e38, 3.5e38, 1e308]


@pytest.mark.parametrize("datatype", sorted(ARRAY_CODES.keys() - {"BOOL"}))
def test_a_number_gets_the_bytes_that_c_gives_it_or_is_refused(datatype):
    for value in NUMBERS:
        try:
            expected = array(ARRAY_CODES[datatype], [value]).tobytes()
        except (OverflowError, TypeError):
            with pytest.raises(ServingError, match="input 'X' is"):
                pack_elements("X", datatype, [value])
        else:
            assert pack_elements("X", datatype, [value]) == pack_elements("X", datatype, [[value]]) == (expected, 1)


@pytest.mark.parametrize("datatype", ["INT8", "FP32"])
@pytest.mark.parametrize("value", [True, None, "1", {}])
def test_what_is_no_number_is_refused_with_its_index(datatype, value):
    with pytest.raises(ServingError, match=r"at `\[1\]`"):
        pack_elements("X", datatype, [1, value])


@pytest.mark.parametrize("count", [0, STEP_ELEMENTS, STEP_ELEMENTS + 1, 3 * STEP_ELEMENTS])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, object])
def test_steps_give_the_same_list(dtype, count):
    values = (np.arange(count) % 100).astype(dtype)
    if dtype is np.float32:
        values[-1:] = np.inf
    tensor = from_array("X", values)
    assert json.loads(b"".join(encode_elements_in_steps(tensor))) == json.loads(encode_elements(tensor))
