"""Tensors as nested JSON lists, which carry neither a type nor a shape: the model's signature supplies both."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from trimaran.gateway.bodies.encoder import STEP_ELEMENTS, Steps
from trimaran.gateway.http.json_codec import encode, pack_elements
from trimaran.gateway.limits import check_shape
from trimaran.model.datatypes import ARRAY_CODES, numpy_dtype
from trimaran.model.errors import invalid
from trimaran.model.options import LimitOptions
from trimaran.model.signature import Signature, TensorSpec
from trimaran.model.tensor import Array, Shape, Tensor, to_array


def only_input(signature: Signature) -> str:
    """The input that a value without a name is for. Raises ServingError."""
    names: list[str] = [name for name, spec in signature.inputs.items() if not spec.optional] or list(signature.inputs)
    if len(names) != 1:
        raise invalid(f"model '{signature.model}' has the inputs {names}; give each value under its input's name")
    return names[0]


def input_spec(signature: Signature, name: str) -> TensorSpec:
    if name not in signature.inputs:
        raise invalid(f"model '{signature.model}' has no input '{name[:100]}'; its inputs are {list(signature.inputs)}")
    return signature.inputs[name]


def is_by_name(value: Any) -> bool:
    return type(value) is dict and value.keys() != {"b64"}


def natural_shape(spec: TensorSpec) -> Shape:
    """Without the dimension of 1 that a config has to give a scalar."""
    return spec.model_shape if spec.shape == (*spec.model_shape, 1) else spec.shape


def read_value(name: str, value: Any, signature: Signature, limits: LimitOptions) -> Array:
    """A last dimension of 1 may be left out. Raises ServingError."""
    spec = input_spec(signature, name)
    if isinstance(value, np.ndarray):  # a file, as numbers
        check_shape(limits, name, value.shape)
        return value
    shape, elements = _flatten(name, value)
    if len(shape) == len(spec.shape) - 1 and (spec.shape[-1] == 1 or (spec.shape[-1], spec.datatype) == (-1, "BYTES")):
        shape.append(1)
    check_shape(limits, name, shape)
    if spec.datatype == "BYTES":
        array = np.array([_read_string(name, element) for element in elements], object)
    else:
        carrier = spec.datatype if spec.datatype in ARRAY_CODES else "FP32"
        array = np.frombuffer(pack_elements(name, carrier, elements)[0], numpy_dtype(carrier))
    try:
        with np.errstate(over="ignore"):  # too large for 16 bits is infinite, as it is for 32
            return array.astype(numpy_dtype(spec.datatype), copy=False).reshape(shape)
    except ValueError as error:  # more dimensions than numpy has
        raise invalid(f"input '{name}' is nested too deeply: {error}") from None


def to_value(tensor: Tensor, spec: TensorSpec) -> Array:
    """Strings stay bytes: see `encode_values`."""
    array = to_array(tensor)
    if natural_shape(spec) != spec.shape and array.shape[-1:] == (1,):
        array = array[..., 0]
    return array.astype(np.float32) if tensor.datatype == "BF16" else array


def with_text(value: Any, *, is_binary: bool = False) -> Any:
    """For strings, in lists or not. One that is not UTF-8 is binary too."""
    if type(value) is list:
        return [with_text(each, is_binary=is_binary) for each in value]
    try:
        return {"b64": b64encode(value).decode()} if is_binary else value.decode()
    except UnicodeDecodeError:
        return with_text(value, is_binary=True)


def encode_values(value: Any, *, is_binary: bool = False) -> Steps:
    """An array or an element of one, or a list of those. `is_binary` is for strings."""
    if type(value) is list:
        yield from encode_list(encode_values(each, is_binary=is_binary) for each in value)
    elif not isinstance(value, np.ndarray) or value.size <= STEP_ELEMENTS:
        yield _encode_few(value, is_binary)
    elif step_rows := STEP_ELEMENTS // (value.size // len(value)):
        starts = range(0, len(value), step_rows)
        yield from encode_list(iter([_encode_few(value[at : at + step_rows], is_binary)[1:-1]]) for at in starts)
    else:
        yield from encode_list(encode_values(row, is_binary=is_binary) for row in value)


def encode_list(entries: Iterator[Steps]) -> Steps:
    yield b"["
    for index, entry in enumerate(entries):
        yield b"," if index else b""
        yield from entry
    yield b"]"


def encode_object(members: dict[str, Steps]) -> Steps:
    yield b"{"
    for index, (name, member) in enumerate(members.items()):
        yield b"%b%b:" % (b"," if index else b"", encode(name))
        yield from member
    yield b"}"


def _encode_few(value: Any, is_binary: bool) -> bytes:
    """Keeps NaN and Infinity, which the fast encoder writes as null."""
    plain = value if type(value) is bytes else value.tolist()
    if type(value) is bytes or value.dtype == object:
        return encode(with_text(plain, is_binary=is_binary))
    encoded = encode(plain)
    return json.dumps(plain, separators=(",", ":")).encode() if b"null" in encoded else encoded


def _flatten(name: str, value: Any) -> tuple[list[int], list[Any]]:
    shape, level = list[int](), [value]
    while list in (types := set(map(type, level))):
        if len(types) > 1 or len(set(map(len, level))) > 1:
            raise invalid(f"input '{name}' is ragged: at depth {len(shape)}, its lists must all have one length")
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    return shape, level


def _read_string(name: str, element: Any) -> bytes:
    try:
        match element:
            case bytes():
                return element
            case str():
                return element.encode(errors="surrogateescape")
            case {"b64": str(text)} if len(element) == 1:
                digits = "".join(text.split())  # TensorFlow's own encode_base64 leaves the padding out
                return b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise invalid(f"input '{name}' holds a string that cannot be decoded: {error}") from None
    raise invalid(f"input '{name}' takes strings, or {{\"b64\": ...}} for bytes, but got {type(element).__name__}")
