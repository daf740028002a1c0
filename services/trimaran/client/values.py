"""Fits the values that users write to the tensors that a model's metadata asks for."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import invalid
from trimaran.model.signature import fits
from trimaran.model.tensor import Array, Shape, format_shape


class InputSpec(Struct):
    name: str
    datatype: str
    shape: Shape  # -1 stands for any size
    is_optional: bool = False  # only a model's config tells

    def __str__(self) -> str:
        return f"{self.name} ({self.datatype} {format_shape(self.shape)})"


def unnamed_input(specs: list[InputSpec]) -> InputSpec | None:
    """The one that a value with no name is for."""
    candidates = [spec for spec in specs if not spec.is_optional] or specs
    return candidates[0] if len(candidates) == 1 else None


def convert(values: Any, spec: InputSpec) -> Array:
    """Raises ValueError rather than change a value by more than rounding."""
    dtype = numpy_dtype(spec.datatype)
    if isinstance(values, np.ndarray) and values.dtype == dtype:
        return values
    exact = np.array(values, dtype=object)
    kinds = {type(value) for value in exact.flat}
    if list in kinds:
        raise ValueError("its rows differ in length")
    if spec.datatype == "BYTES":
        if not kinds <= {str, bytes}:
            raise ValueError("every value must be a string")
        return exact
    if not kinds <= {bool, int, float}:
        raise ValueError("every value must be a number")
    try:
        with np.errstate(all="raise", under="ignore"):
            array = exact.astype(dtype) if dtype.kind in "biu" else exact.astype(np.float64).astype(dtype)
        if dtype.kind not in "biu" or (array.astype(object) == exact).all():
            return array
    except (ArithmeticError, ValueError):
        pass
    raise ValueError(f"some values do not fit {spec.datatype}")


def reshape(array: Array, spec: InputSpec) -> Array:
    """As given, or with a batch dimension in front, or, for a flat list, filling the last dimension of any size."""
    candidates = [array.shape, (1, *array.shape)]
    step = math.prod(size for size in spec.shape if size != -1)
    if array.ndim <= 1:
        filled = [abs(size) for size in spec.shape]
        if step and (open_axes := [axis for axis, size in enumerate(spec.shape) if size == -1]):
            filled[open_axes[-1]] = array.size // step
        candidates.append(tuple(filled))
    for shape in candidates:
        if fits(shape, spec.shape) and math.prod(shape) == array.size:
            return array.reshape(shape)
    if array.ndim > 1:
        raise invalid(f"input {spec} got shape {format_shape(array.shape)}")
    raise invalid(
        f"input {spec} needs {step} values{', or a multiple of that,' * (-1 in spec.shape)} but got {array.size}"
    )
