"""Turns the values on a command line into the tensors that a model's metadata asks for."""

import json
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import invalid
from trimaran.model.tensor import Array, Shape, Tensor, format_shape, from_array


class TensorSpec(Struct):
    name: str
    datatype: str
    shape: Shape  # -1 stands for any size

    def __str__(self) -> str:
        return f"{self.name} ({self.datatype} {format_shape(self.shape)})"


def parse_inputs(words: list[str], specs: list[TensorSpec]) -> list[Tensor]:
    """Each word is NAME=VALUE, or a bare value if the model has one input. Several for one input form a batch."""
    by_name = {spec.name: spec for spec in specs}
    expected = f"the model takes {', '.join(map(str, specs)) or 'no inputs'}"
    if specs and not words:
        raise invalid(f"give a value for each input, as NAME=VALUE; {expected}")

    arrays: dict[str, list[Array]] = defaultdict(list)
    for word in words:
        name, equals, value = word.partition("=")
        if equals and name in by_name:
            arrays[name].append(_parse(value, by_name[name]))
        elif len(specs) == 1 and specs[0].datatype == "BYTES":
            arrays[specs[0].name].append(_convert([os.fsencode(word)], specs[0]))  # whatever it looks like, it is text
        elif equals:
            raise invalid(f"unknown input {name!r}; {expected}")
        elif len(specs) == 1:
            arrays[specs[0].name].append(_parse(word, specs[0]))
        else:
            raise invalid(f"say which input {word!r} is for, as NAME=VALUE; {expected}")
    return [from_array(name, _batch(parts, by_name[name])) for name, parts in arrays.items()]


def _parse(value: str, spec: TensorSpec) -> Array:
    try:
        if value.startswith("@"):
            return _convert(_read(Path(value[1:]).expanduser(), spec), spec)
        if value.startswith("["):
            return _convert(json.loads(value), spec)
        return _convert([os.fsencode(value)] if spec.datatype == "BYTES" else json.loads(f"[{value}]"), spec)
    except json.JSONDecodeError as error:
        raise invalid(f"input {spec}: {value[:80]!r} is neither a list like 1,2.5,3 nor JSON ({error.msg})") from error
    except (OSError, EOFError, ValueError) as error:
        raise invalid(f"input {spec}: {error}") from error


def _read(path: Path, spec: TensorSpec) -> Any:
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=False)
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if spec.datatype == "BYTES":
        return [path.read_bytes()]
    raise ValueError(f"'{path}' must be a .npy or .json file")


def _convert(values: Any, spec: TensorSpec) -> Array:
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


def _batch(parts: list[Array], spec: TensorSpec) -> Array:
    shaped = [_reshape(part, spec) for part in parts]
    if len(shaped) == 1:
        return shaped[0]
    if spec.shape[:1] != (-1,):
        raise invalid(f"input {spec} takes no batch, but got {len(parts)} values; give it one")
    if len({part.shape[1:] for part in shaped}) > 1:
        shapes = ", ".join(format_shape(part.shape) for part in shaped)
        raise invalid(f"input {spec}: values in one batch must have the same shape, but got {shapes}")
    return np.concatenate(shaped)


def _reshape(array: Array, spec: TensorSpec) -> Array:
    """As given, or with a batch dimension in front, or, for a flat list, filling the last dimension of any size."""
    candidates = [array.shape, (1, *array.shape)]
    step = math.prod(size for size in spec.shape if size != -1)
    if array.ndim <= 1:
        filled = [abs(size) for size in spec.shape]
        if step and (open_axes := [axis for axis, size in enumerate(spec.shape) if size == -1]):
            filled[open_axes[-1]] = array.size // step
        candidates.append(tuple(filled))
    for shape in candidates:
        fits = len(shape) == len(spec.shape) and all(
            want in (-1, size) for want, size in zip(spec.shape, shape, strict=True)
        )
        if fits and math.prod(shape) == array.size:
            return array.reshape(shape)
    if array.ndim > 1:
        raise invalid(f"input {spec} got shape {format_shape(array.shape)}")
    raise invalid(
        f"input {spec} needs {step} values{', or a multiple of that,' * (-1 in spec.shape)} but got {array.size}"
    )
