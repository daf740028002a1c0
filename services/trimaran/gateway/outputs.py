"""What a client may ask to have done with an output: classify it, or write it to shared memory."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from trimaran.gateway.shared_memory import Place
from trimaran.model.errors import invalid
from trimaran.model.tensor import Array, Tensor, pack_strings, payload, to_array


class Classes(Struct, gc=False):
    count: int
    labels: Sequence[str]
    is_batched: bool


# By output name. An output that has none goes back as it is.
Treatments = dict[str, Classes | Place]


def treat(outputs: list[Tensor], treatments: Treatments) -> None:
    """Replace the outputs that have a treatment. One that went to shared memory is left with no data."""
    for index, tensor in enumerate(outputs):
        treatment = treatments.get(tensor.name)
        if isinstance(treatment, Classes):
            outputs[index] = classify(tensor, treatment)
        elif treatment is not None:
            treatment.write(tensor.name, tensor.data)
            tensor.data = b""


def classify(tensor: Tensor, classes: Classes) -> Tensor:
    """The highest values of each row, as "value:index:label". Among equals, the lower index comes first."""
    if tensor.datatype in ("BYTES", "BOOL"):
        raise invalid(
            f"class result not available for output due to unsupported type '{tensor.datatype}'; "
            f"ask for '{tensor.name}' without classification"
        )
    array = to_array(tensor)
    is_batched = classes.is_batched and bool(array.ndim)
    is_integer = array.dtype.kind in "iu"
    row_count = len(array) if is_batched else 1
    rows: Array = (array if is_integer else array.astype(np.float64)).reshape(
        row_count, array.size // max(row_count, 1)
    )
    order = _lowest(~rows if is_integer else -rows, classes.count)

    strings = []
    for indexes, values in zip(order.tolist(), np.take_along_axis(rows, order, 1).tolist(), strict=True):
        for index, value in zip(indexes, values, strict=True):
            text = f"{value}:{index}" if is_integer else f"{value:f}:{index}"
            label = classes.labels[index] if index < len(classes.labels) else ""
            strings.append((f"{text}:{label}" if label else text).encode())
    return Tensor(tensor.name, "BYTES", order.shape if is_batched else order.shape[1:], payload(pack_strings(strings)))


def _lowest(rows: Array, count: int) -> Array:
    """Where each row's lowest values are. Sorting whole rows of a vocabulary's size would hold up every other call."""
    if rows.shape[1] <= count or not len(rows):
        return np.argsort(rows, kind="stable")[:, :count]
    order = []
    for row in rows:
        candidates = np.flatnonzero(~(row > np.partition(row, count - 1)[count - 1]))  # unlike <=, this keeps NaN
        order.append(candidates[np.argsort(row[candidates], kind="stable")[:count]])
    return np.array(order)
