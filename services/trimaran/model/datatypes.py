"""The 14 tensor data types, under their protocol names ("FP32", "BYTES")."""

from functools import cache
from typing import Any

import numpy as np

_NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in _NUMPY_DTYPES.items()}

# BYTES elements vary in size, which is written as 0.
ELEMENT_BYTES = {name: dtype.itemsize for name, dtype in _NUMPY_DTYPES.items()} | {"BYTES": 0, "BF16": 2}

# Triton numbers the types from 1, in this order, and so does the native backend's trimaran.h.
TYPE_NUMBERS = {datatype: number for number, datatype in enumerate(ELEMENT_BYTES, start=1)}

# The `array` module's type code for each type that JSON and typed contents carry as numbers.
ARRAY_CODES = {
    "BOOL": "B",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP32": "f",
    "FP64": "d",
}


@cache
def numpy_dtype(datatype: str) -> np.dtype[Any]:
    if datatype == "BF16":
        import ml_dtypes  # noqa: PLC0415 (few models need it, and every worker would pay for it)

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return _NUMPY_DTYPES[datatype]


def datatype_of(dtype: np.dtype[Any]) -> str:
    """Raises TypeError for a dtype that the protocol cannot carry."""
    if datatype := _DATATYPES.get(dtype):
        return datatype
    if dtype.kind in "SUT":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    if not dtype.isnative:
        return datatype_of(dtype.newbyteorder("="))
    raise TypeError(f"numpy dtype '{dtype}' is not a tensor data type; use one of {', '.join(ELEMENT_BYTES)}")


def from_config_name(data_type: str) -> str:
    """TYPE_FP32 -> FP32, TYPE_STRING -> BYTES."""
    return "BYTES" if data_type == "TYPE_STRING" else data_type.removeprefix("TYPE_")


def to_config_name(datatype: str) -> str:
    """FP32 -> TYPE_FP32, BYTES -> TYPE_STRING."""
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
