"""Between Triton's names and numbers for data types and numpy's, and between strings and their packed form."""

from typing import Any

import numpy as np

from trimaran.model.datatypes import TYPE_NUMBERS, datatype_of, numpy_dtype, to_config_name
from trimaran.model.tensor import Array, from_array, unpack_strings

TRITON_STRING_TO_NUMPY: dict[str, type[Any]] = {
    to_config_name(datatype): numpy_dtype(datatype).type for datatype in TYPE_NUMBERS if datatype != "BF16"
} | {"TYPE_BOOL": bool}

_DATATYPES_BY_NUMBER = {number: datatype for datatype, number in TYPE_NUMBERS.items()}


def triton_string_to_numpy(triton_type_string: str) -> type[Any]:
    """TYPE_FP32 -> numpy.float32. Raises KeyError for an unknown name."""
    if triton_type_string == "TYPE_BF16":
        return numpy_dtype("BF16").type
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type[Any] | None:
    datatype = _DATATYPES_BY_NUMBER.get(data_type)
    return numpy_dtype(datatype).type if datatype else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    try:
        return None if data_type is None else TYPE_NUMBERS[datatype_of(np.dtype(data_type))]
    except TypeError:
        return None


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    """Each element after its 4-byte length, or None if the array does not hold strings."""
    return bytes(from_array("", input_tensor).data) if input_tensor.dtype.kind in "OSUT" else None


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(unpack_strings(encoded_tensor), dtype=object)
