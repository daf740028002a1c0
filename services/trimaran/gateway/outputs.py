"""What a client may ask to have done with an output: classify it, or write it to shared memory."""

from collections.abc import Generator, Sequence

import numpy as np
from msgspec import Struct

from trimaran.gateway.bodies.encoder import STEP_ELEMENTS, Steps
from trimaran.gateway.shared_memory.regions import RegionSlice
from trimaran.model.errors import invalid
from trimaran.model.tensor import Array, Tensor, pack_strings, payload, to_array

_STEP_CLASSES = 2048


class Classification(Struct, gc=False):
    count: int
    labels: Sequence[str]
    is_batched: bool


# By output name. An output that has none goes back as it is.
OutputOptions = dict[str, Classification | RegionSlice]


def size_of(outputs: list[Tensor] | None) -> int:
    size_bytes = 0
    for tensor in outputs or ():
        size_bytes += len(tensor.data)
    return size_bytes


def write_to_regions(outputs: list[Tensor], output_options: OutputOptions) -> None:
    """An output that goes to shared memory is left with no data."""
    for index, tensor in enumerate(outputs):
        if isinstance(region_slice := output_options.get(tensor.name), RegionSlice):
            region_slice.write(tensor.name, tensor.data)
            outputs[index] = Tensor(tensor.name, tensor.datatype, tensor.shape, b"")


def classify_outputs(outputs: list[Tensor], output_options: OutputOptions) -> Steps:
    """Replaces those that are wanted as classes. Its steps are empty."""
    for index, tensor in enumerate(outputs):
        if isinstance(classes := output_options.get(tensor.name), Classification):
            outputs[index] = yield from _classify(tensor, classes)


def _classify(tensor: Tensor, classes: Classification) -> Generator[bytes, None, Tensor]:
    """The highest values of each row, as "value:index:label". Among equals, the lower index comes first."""
    if tensor.datatype in ("BYTES", "BOOL"):
        raise invalid(
            f"class result not available for output due to unsupported type '{tensor.datatype}'; "
            f"ask for '{tensor.name}' without classification"
        )
    array = to_array(tensor)
    is_batched = classes.is_batched and bool(array.ndim)
    row_count = len(array) if is_batched else 1
    width = array.size // max(row_count, 1)
    rows, step_rows = array.reshape(row_count, width), max(1, STEP_ELEMENTS // max(width, 1))
    is_integer, packed = array.dtype.kind in "iu", []
    for first in range(0, row_count, step_rows):
        block: Array = rows[first : first + step_rows].astype(array.dtype if is_integer else np.float64, copy=False)
        order = _lowest(~block if is_integer else -block, classes.count)
        indexes, values = order.ravel(), np.take_along_axis(block, order, 1).ravel()
        for start in range(0, len(indexes), _STEP_CLASSES):
            step = slice(start, start + _STEP_CLASSES)
            packed.append(_describe(indexes[step].tolist(), values[step].tolist(), classes.labels))
            yield b""
    count = min(width, classes.count)
    return Tensor(tensor.name, "BYTES", (row_count, count) if is_batched else (count,), payload(b"".join(packed)))


def _describe(indexes: list[int], values: list[int] | list[float], labels: Sequence[str]) -> bytes:
    strings = []
    for index, value in zip(indexes, values, strict=True):
        text = f"{value}:{index}" if type(value) is int else f"{value:f}:{index}"
        label = labels[index] if index < len(labels) else ""
        strings.append((f"{text}:{label}" if label else text).encode())
    return pack_strings(strings)


def _lowest(rows: Array, count: int) -> Array:
    """Where each row's lowest values are. Sorting whole rows of a vocabulary's size would hold up every other call."""
    if rows.shape[1] <= count:
        return np.argsort(rows, kind="stable")[:, :count]
    order = []
    for row in rows:
        candidates = np.flatnonzero(~(row > np.partition(row, count - 1)[count - 1]))  # unlike <=, this keeps NaN
        order.append(candidates[np.argsort(row[candidates], kind="stable")[:count]])
    return np.array(order)
