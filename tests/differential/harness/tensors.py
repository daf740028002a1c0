"""Tensors as the tables write them, and their binary form."""

import struct
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

DTYPES = {
    "BOOL": np.bool_,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "FP16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP32": np.float32,
    "FP64": np.float64,
    "BYTES": object,
}


@dataclass(frozen=True)
class Tensor:
    """`data` is nested lists, or bytes that travel as they are, or None for a tensor in shared memory."""

    name: str
    datatype: str
    data: object
    shape: list | None = None  # by default, the nesting of `data`
    parameters: dict = field(default_factory=dict)

    @property
    def dims(self):
        return list(np.shape(self.data)) if self.shape is None else self.shape

    @property
    def flat(self):
        return np.array(self.data, object).ravel().tolist()

    @property
    def raw(self):
        if isinstance(self.data, bytes):
            return self.data
        if self.datatype == "BYTES":
            return b"".join(struct.pack("<I", len(item)) + item for item in map(encode, self.flat))
        return np.array(self.flat, DTYPES[self.datatype]).tobytes()


def fp32(data, name="X", **more):
    return Tensor(name, "FP32", data, **more)


def int32(data, name="X", **more):
    return Tensor(name, "INT32", data, **more)


def text(data, name="X", **more):
    return Tensor(name, "BYTES", data, **more)


def encode(string):
    """Lone surrogates stand for bytes that are not UTF-8."""
    return string.encode(errors="surrogateescape")


def decode(raw):
    return raw.decode(errors="surrogateescape")


def values(datatype, raw):
    if datatype != "BYTES":
        return np.frombuffer(raw, DTYPES[datatype]).tolist()
    strings = []
    while raw:
        end = 4 + struct.unpack_from("<I", raw)[0]
        strings.append(decode(raw[4:end]))
        raw = raw[end:]
    return strings
