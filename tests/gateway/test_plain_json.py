"""The short way through JSON gives what the full one does, or leaves the request to it."""

import json

import pytest
from msgspec.structs import replace

from trimaran.gateway.http.json_codec import pack_elements
from trimaran.gateway.http.plain_json import read_plain
from trimaran.model.datatypes import ARRAY_CODES
from trimaran.model.errors import ServingError
from trimaran.model.options import LimitOptions
from trimaran.model.request import Request
from trimaran.model.tensor import Tensor

LIMITS = LimitOptions()
EDGES = [
    sign * 2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)
]
VALUES = [*EDGES, 0, 0.1, -0.0, 1.0, 1e-46, 3.4028235e38, 3.5e38, 1e308, 10**400, True, None, "1", [1]]


def text(datatype="INT8", shape=(1, 2), data=(1, 2), count=1, **members):
    entry = {"name": "X", "datatype": datatype, "shape": shape, "data": data}
    return json.dumps({"inputs": [entry] * count, **members}).encode()


def test_it_reads_the_id_the_inputs_and_the_outputs():
    request = read_plain(text(id="a", outputs=[{"name": "Y"}]), LIMITS)
    assert request == Request([Tensor("X", "INT8", (1, 2), b"\1\2")], ["Y"], id="a")


@pytest.mark.parametrize("datatype", sorted(ARRAY_CODES.keys() - {"BOOL"}))
def test_a_value_gets_the_same_bytes_or_is_left(datatype):
    requests = [(value, read_plain(text(datatype, [1], [value]), LIMITS)) for value in VALUES]
    assert any(request for _, request in requests)
    for value, request in requests:
        try:
            expected, _ = pack_elements("X", datatype, [value])
        except ServingError:
            assert request is None, value
        else:
            assert request is None or request.inputs[0].data == expected, value


@pytest.mark.parametrize(
    "other",
    [text("BOOL"), text("FP16"), text(data=[1]), text(data=[[1, 2]]), text(shape=[-1, -2]), text(parameters={}), b"{"],
)
def test_other_texts_are_left(other):
    assert read_plain(other, LIMITS) is None


@pytest.mark.parametrize(
    ("limit", "needed"), [("max_rank", 2), ("max_elements", 2), ("max_tensors", 3), ("max_json_depth", 4)]
)
def test_the_limits_hold(limit, needed):
    assert read_plain(text(count=3), replace(LIMITS, **{limit: needed}))
    assert read_plain(text(count=3), replace(LIMITS, **{limit: needed - 1})) is None
