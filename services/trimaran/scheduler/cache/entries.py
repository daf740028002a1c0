"""The bytes of the cache's keys and entries. A key covers Trimaran's version, so these formats are free to change."""

import hashlib
from collections.abc import Collection, Mapping
from operator import attrgetter

import numpy as np
from msgspec import DecodeError, Struct, msgpack

from trimaran.model.request import Parameters, Request, Response
from trimaran.model.tensor import BULK_BYTES, Shape, Tensor


class _Entry(Struct, array_like=True, gc=False):
    outputs: list[tuple[str, str, Shape, memoryview]]
    parameters: Parameters | None
    callees: Mapping[str, str]


_encode = msgpack.Encoder(order="sorted").encode
_decode = msgpack.Decoder(_Entry).decode
_name_of = attrgetter("name")


def key_of(scope: bytes, request: Request, all_outputs: Collection[str]) -> bytes:
    """Covers all that a model sees of a request, but for its id and how urgent it is.

    It covers the tenant too, since a quick answer would tell one tenant what another has asked.
    """
    inputs = sorted(request.inputs, key=_name_of)
    layout = [(tensor.name, tensor.datatype, tensor.shape, len(tensor.data)) for tensor in inputs]
    outputs = sorted(request.outputs or all_outputs)
    digest = hashlib.sha256(_encode((scope, layout, outputs, request.parameters or None, request.tenant)))
    for tensor in inputs:
        digest.update(tensor.data)
    return digest.digest()


def pack(response: Response, callees: Mapping[str, str]) -> bytes:
    """`callees` has the digest of each other model that had a part in the response."""
    outputs = [(each.name, each.datatype, each.shape, memoryview(each.data)) for each in response.outputs or ()]
    return _encode(_Entry(outputs, response.parameters, callees))


def unpack(packed: bytes) -> tuple[Response, Mapping[str, str]] | None:
    """None for bytes that are no entry. Bulk payloads are read-only views of `packed`."""
    try:
        entry = _decode(packed)
    except (DecodeError, UnicodeError):
        return None
    outputs = [
        Tensor(name, datatype, shape, bytes(data) if len(data) < BULK_BYTES else np.frombuffer(data, np.uint8))
        for name, datatype, shape, data in entry.outputs
    ]
    return Response(0, outputs, parameters=entry.parameters), entry.callees
