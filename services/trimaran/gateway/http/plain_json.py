"""A short way through the usual JSON request: flat lists of numbers, and no parameters."""

import struct
from math import prod
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from trimaran.gateway.limits import check_shape, check_tensor_count
from trimaran.model.datatypes import ARRAY_CODES
from trimaran.model.errors import ServingError
from trimaran.model.options import LimitOptions
from trimaran.model.request import Request
from trimaran.model.tensor import Tensor, payload

# In a longer text the numbers outweigh the work that is saved, and it would cost more to read it twice.
LARGEST_PLAIN_BYTES = 16 * 1024
_DEPTH = 4  # the document, its inputs, one of them, and its data
_FORMATS = {datatype: f"<%d{code}" for datatype, code in ARRAY_CODES.items() if datatype != "BOOL"}


class _Input(Struct, gc=False, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: tuple[Annotated[int, Meta(ge=0, le=2**63 - 1)], ...]
    data: list[int | float]


class _Output(Struct, gc=False, forbid_unknown_fields=True):
    name: str


class _Document(Struct, gc=False, forbid_unknown_fields=True):
    inputs: list[_Input]
    outputs: tuple[_Output, ...] = ()
    id: str = ""


_decode = msgspec.json.Decoder(_Document).decode


def read_plain(text: bytes, limits: LimitOptions) -> Request | None:
    """None for any other text, even a wrong one: the full reader takes those, and words the errors."""
    if limits.max_json_depth < _DEPTH:
        return None
    inputs = []
    try:
        document = _decode(text)
        check_tensor_count(limits, len(document.inputs), len(document.outputs))
        for entry in document.inputs:
            check_shape(limits, entry.name, entry.shape)
            if (elements := prod(entry.shape)) != len(entry.data):
                return None
            data = struct.pack(_FORMATS[entry.datatype] % elements, *entry.data)
            inputs.append(Tensor(entry.name, entry.datatype, entry.shape, payload(data)))
    except (ServingError, msgspec.MsgspecError, struct.error, KeyError, OverflowError, ValueError):
        return None
    outputs = [output.name for output in document.outputs] if document.outputs else []
    return Request(inputs, outputs, id=document.id)
