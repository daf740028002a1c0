"""Ragged batches: the inputs that tell a model where each request lies, and the outputs that are cut the same way."""

from collections.abc import Callable
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from trimaran.backends.config import batch_outputs, model_dims, ragged_inputs
from trimaran.backends.interface import Config
from trimaran.model.datatypes import from_config_name, numpy_dtype
from trimaran.model.errors import internal, invalid
from trimaran.model.request import Request
from trimaran.model.tensor import Array, Shape, format_shape


def _element_counts(shapes: list[Shape]) -> list[int]:
    return [prod(shape) for shape in shapes]


def _row_shapes(shapes: list[Shape]) -> list[Shape]:
    return [shape[1:] for shape in shapes for _ in range(shape[0])]


# A kind of batch input -> its value, from the shape of its source input in each request.
_BATCH_INPUT_KINDS: dict[str, Callable[[list[Shape]], Any]] = {
    "BATCH_ELEMENT_COUNT": _element_counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda shapes: list(accumulate(_element_counts(shapes))),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda shapes: list(accumulate(_element_counts(shapes), initial=0)),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda shapes: np.zeros(max(_element_counts(shapes))),
    "BATCH_ITEM_SHAPE": _row_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda shapes: np.ravel(_row_shapes(shapes)),
}


class RaggedLayout:
    def __init__(self, config: Config) -> None:
        self.inputs = ragged_inputs(config)
        self.outputs = batch_outputs(config)
        self._batch_inputs = config.get("batch_input", ())
        self._output_dims = {tensor["name"]: model_dims(tensor) for tensor in config["output"]}

    def batch_inputs(self, requests: list[Request]) -> dict[str, Array]:
        arrays = {}
        for entry in self._batch_inputs:
            value = _BATCH_INPUT_KINDS[entry["kind"]](_shapes(requests, entry["source_input"][0]))
            array = np.asarray(value, numpy_dtype(from_config_name(entry["data_type"])))
            arrays.update(dict.fromkeys(entry["target_name"], array))
        return arrays

    def scatter(self, name: str, array: Array, requests: list[Request]) -> list[Array]:
        """Each request's part of an output. A variable dimension takes its size from the source input."""
        source = self.outputs[name]
        shapes = [self._output_shape(name, source_shape) for source_shape in _shapes(requests, source)]
        ends = list(accumulate(_element_counts(shapes)))
        if array.size != ends[-1]:
            raise internal(
                f"batch output '{name}' has {array.size} elements, but the shapes of input '{source}' call for "
                f"{ends[-1]}: correct the model, or the output's dims"
            )
        return [part.reshape(shape) for part, shape in zip(np.split(array.ravel(), ends[:-1]), shapes, strict=True)]

    def _output_shape(self, name: str, source_shape: Shape) -> Shape:
        dims = [-1, *self._output_dims[name]]
        if -1 in dims[len(source_shape) :]:
            raise internal(
                f"batch output '{name}' has shape {format_shape(dims)}, with a variable dimension that its source "
                f"input of shape {format_shape(source_shape)} lacks: give that dimension a size"
            )
        return tuple(source_shape[axis] if size == -1 else size for axis, size in enumerate(dims))


def _shapes(requests: list[Request], name: str) -> list[Shape]:
    shapes = [tensor.shape for request in requests for tensor in request.inputs if tensor.name == name]
    if len(shapes) != len(requests):
        raise invalid(f"input '{name}' must be sent, because a batch_input or batch_output is derived from it")
    return shapes
