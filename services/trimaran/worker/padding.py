"""Pads a batch's requests to one length, and trims their outputs back. It is the same for every backend."""

import numpy as np
from msgspec.structs import replace

from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import internal
from trimaran.model.request import Request, Response
from trimaran.model.settings import Padding
from trimaran.model.tensor import Tensor, format_shape, from_array, to_array


class Padder:
    """`trim` may be called from any thread."""

    def __init__(self, padding: Padding) -> None:
        self._values = {
            name: float(padded.value) if isinstance(padded.value, str) else padded.value
            for name, padded in padding.inputs.items()
        }
        self._input_axes = padding.input_axes()
        self._output_axes = padding.output_axes()
        self._lengths: dict[int, tuple[int, int]] = {}  # a request's own and its padded one, until it ends

    def pad(self, requests: list[Request]) -> None:
        """In place, and to the longest in the batch."""
        axes = self._input_axes
        lengths = {
            request.call: tensor.shape[axes[tensor.name]]
            for request in requests
            for tensor in request.inputs
            if tensor.name in axes
        }
        longest = max(lengths.values(), default=0)
        for request in requests:
            if lengths.get(request.call, longest) < longest:
                request.inputs = [self._padded(each, longest) if each.name in axes else each for each in request.inputs]
        if self._output_axes:
            self._lengths.update({call: (length, longest) for call, length in lengths.items()})

    def forget(self, requests: list[Request]) -> None:
        """They were padded, and will not run."""
        for request in requests:
            self._lengths.pop(request.call, None)

    def trim(self, response: Response) -> Response:
        lengths = self._lengths.pop(response.call, None) if response.final else self._lengths.get(response.call)
        if lengths is None or not response.outputs:
            return response
        length, padded_length = lengths
        outputs = []
        for tensor in response.outputs:
            axis = self._output_axes.get(tensor.name)
            # Checked in every batch, so that a wrong setting shows at once and not only under load.
            if axis and tensor.shape[axis : axis + 1] != (padded_length,):
                error = internal(
                    f"output '{tensor.name}' has shape {format_shape(tensor.shape)} for inputs of length "
                    f"{padded_length}, so it cannot be trimmed; remove it from padding.outputs in trimaran.yaml, "
                    "or correct its axis"
                )
                return replace(response, outputs=None, failure=error.failure)
            if axis and length < padded_length:
                outputs.append(from_array(tensor.name, to_array(tensor)[_up_to(length, axis)]))
            else:
                outputs.append(tensor)
        return replace(response, outputs=outputs)

    def _padded(self, tensor: Tensor, length: int) -> Tensor:
        axis, shape = self._input_axes[tensor.name], tensor.shape
        array = np.full(
            (*shape[:axis], length, *shape[axis + 1 :]), self._values[tensor.name], numpy_dtype(tensor.datatype)
        )
        array[_up_to(shape[axis], axis)] = to_array(tensor)
        return from_array(tensor.name, array)


def _up_to(length: int, axis: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(length),)
