"""A probe's samples: from the text of trimaran.yaml to tensors, and how an answer differs from the expected one."""

from math import prod

import numpy as np

from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import invalid
from trimaran.model.settings import Sample
from trimaran.model.signature import TensorSpec
from trimaran.model.tensor import Array, Tensor, format_shape, from_array, to_array

_MAX_ELEMENTS = 2**24
_FLAGS = {"true": True, "false": False, "1": True, "0": False}


def sample_tensor(name: str, sample: Sample, spec: TensorSpec) -> Tensor:
    """A sample may leave out its batch dimension, and one value fills any shape. Raises ServingError."""
    shape = tuple(sample.shape)
    if not shape:  # a lone value
        shape = tuple(abs(size) for size in spec.shape)
    elif spec.is_batched and len(shape) == len(spec.shape) - 1:
        shape = (1, *shape)
    if prod(shape) > _MAX_ELEMENTS:
        raise invalid(f"a sample may have {_MAX_ELEMENTS} elements, and {format_shape(shape)} has more")
    if len(sample.values) not in (1, prod(shape)):
        raise invalid(f"{len(sample.values)} values do not fill {format_shape(shape)}; give {prod(shape)}, or one")
    values = np.array([_element(text, spec.datatype) for text in sample.values], numpy_dtype(spec.datatype))
    return from_array(name, np.broadcast_to(values, prod(shape)).reshape(shape))


def difference(actual: Tensor, expected: Tensor, tolerance: float) -> str:
    """Empty if they agree. Floats may differ by `tolerance` times the expected size, or times 1 if that is more."""
    subject = f"output '{expected.name}'"
    if (actual.datatype, actual.shape) != (expected.datatype, expected.shape):
        got, wanted = (f"{tensor.datatype}{format_shape(tensor.shape)}" for tensor in (actual, expected))
        return f"{subject} is {got}, not {wanted}"
    found, known = to_array(actual).ravel(), to_array(expected).ravel()
    agrees = _are_close(found, known, tolerance) if _is_float(expected.datatype) else found == known
    if agrees.all():
        return ""
    index = int(np.argmin(agrees))
    return f"{subject} has {found[index]!s:.80} at element {index}, not {known[index]!s:.80}"


def _are_close(found: Array, known: Array, tolerance: float) -> Array:
    found, known = found.astype(np.float64), known.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_near = np.isfinite(known) & (abs(found - known) <= tolerance * np.maximum(1, abs(known)))
    agrees: Array = is_near | (found == known) | (np.isnan(found) & np.isnan(known))
    return agrees


def _element(text: str, datatype: str) -> bytes | bool | int | float:
    if datatype == "BYTES":
        return text.encode(errors="backslashreplace")
    word = text.strip().lower()
    try:
        if datatype == "BOOL":
            return _FLAGS[word]
        if _is_float(datatype):
            value = float(word.replace(".inf", "inf").replace(".nan", "nan"))
            with np.errstate(over="ignore"):
                if "inf" in word or not np.isinf(np.array(value, numpy_dtype(datatype))):
                    return value
        else:
            limits = np.iinfo(numpy_dtype(datatype))
            if limits.min <= (number := int(word.removesuffix(".0"))) <= limits.max:
                return number
    except (KeyError, ValueError):
        pass
    raise invalid(f"'{text[:80]}' is not a value of type {datatype}")


def _is_float(datatype: str) -> bool:
    return datatype.startswith(("FP", "BF"))
