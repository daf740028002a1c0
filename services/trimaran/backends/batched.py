"""The base of every runtime that takes whole arrays: gather a batch, run it once, scatter the rows."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np

from trimaran.backends.interface import Backend, Config, Instance
from trimaran.backends.ragged import RaggedLayout
from trimaran.backends.signature import FileSignature
from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import internal, invalid
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Array, Tensor, format_shape, from_array, unpack_strings


def require_inputs(names: Iterable[str], inputs: dict[str, Array]) -> None:
    """For a runtime that needs every input, whichever of them the config calls optional."""
    for name in names:
        if name not in inputs:
            raise invalid(f"input '{name}' must be sent: the config calls it optional, but the model has no default")


class BatchedBackend(Backend):
    @abstractmethod
    def load_runtime(self, config: Config, instance: Instance) -> None: ...

    @abstractmethod
    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        """The named outputs, in order, in arrays that no later run writes to. Inputs may be read-only."""

    def load(self, config: Config, instance: Instance) -> None:
        self._has_batch_dimension = config["max_batch_size"] > 0
        self._all_outputs = [tensor["name"] for tensor in config["output"]]
        self._ragged = RaggedLayout(config)
        self._file_scalar_inputs: set[str] = set()
        self._file_scalar_outputs: set[str] = set()
        self.load_runtime(config, instance)

    def agree_with(self, signature: FileSignature, config: Config) -> None:
        """For `load_runtime`: refuses a config that disagrees with the file, and lets dims [1] stand for a scalar."""
        signature.check(config)
        self._file_scalar_inputs = signature.scalars(config, "input")
        self._file_scalar_outputs = signature.scalars(config, "output")

    def execute(self, requests: list[Request]) -> list[Response]:
        if not self._has_batch_dimension:
            return [self._execute_alone(request) for request in requests]

        wanted = [request.outputs or self._all_outputs for request in requests]
        names = list(dict.fromkeys(name for outputs in wanted for name in outputs))
        arrays = self.run(self.gather(requests), names)
        parts = {name: self.scatter(name, array, requests) for name, array in zip(names, arrays, strict=True)}
        return [
            Response(request.call, [from_array(name, parts[name][index]) for name in wanted[index]])
            for index, request in enumerate(requests)
        ]

    def _execute_alone(self, request: Request) -> Response:
        names = request.outputs or self._all_outputs
        inputs = {
            tensor.name: self.join([tensor]).reshape(() if tensor.name in self._file_scalar_inputs else tensor.shape)
            for tensor in request.inputs
        }
        outputs = [
            from_array(name, np.atleast_1d(array) if name in self._file_scalar_outputs else array)
            for name, array in zip(names, self.run(inputs, names), strict=True)
        ]
        return Response(request.call, outputs)

    def gather(self, requests: list[Request]) -> dict[str, Array]:
        columns: dict[str, list[Tensor]] = defaultdict(list)
        for request in requests:
            for tensor in request.inputs:
                columns[tensor.name].append(tensor)
        rows = sum(request.rows for request in requests)
        inputs = self._ragged.batch_inputs(requests)
        for name, tensors in columns.items():
            flat = self.join(tensors)
            inputs[name] = flat if name in self._ragged.inputs else flat.reshape(rows, *tensors[0].shape[1:])
        return inputs

    def scatter(self, name: str, array: Array, requests: list[Request]) -> list[Array]:
        if name in self._ragged.outputs:
            return self._ragged.scatter(name, array, requests)
        bounds = list(accumulate((request.rows for request in requests), initial=0))
        if array.shape[:1] != (bounds[-1],):
            raise internal(
                f"output '{name}' of model '{self.model.name}' has shape {format_shape(array.shape)} for a batch of "
                f"{bounds[-1]}: its first dimension must be the batch size; if the model cannot batch, set "
                "max_batch_size to 0 and write every dimension in dims"
            )
        return [array[start:end] for start, end in pairwise(bounds)]

    def join(self, tensors: list[Tensor]) -> Array:
        """The tensors' elements in one flat array. A lone tensor of numbers is not copied."""
        first = tensors[0]
        if first.datatype == "BYTES":
            return np.array([string for tensor in tensors for string in unpack_strings(tensor.data)], dtype=object)
        data = first.data if len(tensors) == 1 else b"".join([tensor.data for tensor in tensors])
        return np.frombuffer(data, numpy_dtype(first.datatype))
