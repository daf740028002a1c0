"""Implicit state: outputs of one request that come back as inputs of its sequence's next."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import TypeAlias

from trimaran.model.datatypes import ELEMENT_BYTES, from_config_name
from trimaran.model.errors import Code, Failure, invalid
from trimaran.model.request import Response
from trimaran.model.tensor import Tensor, format_shape, payload
from trimaran.scheduler.sequences.controls import zeros
from trimaran.wire.messages import SLOT_INPUT
from trimaran.wire.proto.model_config_pb2 import DataType, ModelConfig, ModelSequenceBatching

SequenceState: TypeAlias = dict[str, Tensor]  # the next request's inputs, by the name of the output that replaces each

_MAX_INITIAL_BYTES = 4 * 1024**3


class ImplicitState:
    """What a config's `state` entries mean. The values are each sequence's own."""

    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name
        self._batch_dimension = (1,) if config.max_batch_size else ()
        self._all_outputs = [spec.name for spec in config.output]
        self._specs = {spec.output_name: spec for spec in config.sequence_batching.state}
        self._dims = {name: (*self._batch_dimension, *spec.dims) for name, spec in self._specs.items()}
        self.initial: SequenceState = {name: self._unfilled(spec) for name, spec in self._specs.items()}
        self.exists = bool(self._specs)
        self._stays_in_place = any(spec.use_same_buffer_for_input_output for spec in self._specs.values())
        # Whether the scheduler holds all that there is to know of a sequence, so that any instance can carry it on.
        self.is_portable = self.exists and not self._stays_in_place

    def fill_initial(self, files: Mapping[str, bytes]) -> None:
        """`files` are those of the model's initial_state folder. Raises ServingError for a state that is too large."""
        for name, spec in self._specs.items():
            tensor = self.initial[name]
            if prod(tensor.shape) * (ELEMENT_BYTES[tensor.datatype] or 4) > _MAX_INITIAL_BYTES:
                raise invalid(
                    f"state '{tensor.name}' of shape {format_shape(tensor.shape)} would take more than "
                    f"{_MAX_INITIAL_BYTES // 1024**3} GiB for each sequence; correct its dims"
                )
            if spec.initial_state and (file_name := spec.initial_state[0].data_file):
                tensor.data = payload(_first_elements(files[file_name], tensor.datatype, prod(tensor.shape)))
            else:
                self.initial[name] = zeros(tensor.name, tensor.datatype, tensor.shape)

    def inputs(self, state: SequenceState, slot_number: int) -> Iterable[Tensor]:
        """A state that stays in place may hold only its worker's ticket for the data, which is kept by slot."""
        if self._stays_in_place:
            return [*state.values(), Tensor(SLOT_INPUT, "INT32", (1,), slot_number.to_bytes(4, "little"))]
        return state.values()

    def outputs_to_ask_for(self, wanted: list[str]) -> list[str]:
        return list(dict.fromkeys([*(wanted or self._all_outputs), *self._specs]))

    def keep(self, state: SequenceState, response: Response, wanted: list[str]) -> None:
        """Move the response's state outputs into `state`, leaving it only what the client asked for.

        If any is unlike its config, the response fails instead: the next batch, and so other sequences, would suffer.
        """
        if not response.outputs:
            return
        produced = [tensor for tensor in response.outputs if tensor.name in self._specs]
        for tensor in produced:
            if failure := self._misfit(tensor):
                response.outputs, response.failure = None, failure
                return
        for tensor in produced:
            state[tensor.name] = Tensor(self._specs[tensor.name].input_name, tensor.datatype, tensor.shape, tensor.data)
        wanted = wanted or self._all_outputs
        response.outputs = [tensor for tensor in response.outputs if tensor.name in wanted]

    def _misfit(self, tensor: Tensor) -> Failure | None:
        datatype, dims, shape = self.initial[tensor.name].datatype, self._dims[tensor.name], tensor.shape
        fits = shape == dims or (
            len(shape) == len(dims) and all(want in (size, -1) for size, want in zip(shape, dims, strict=True))
        )
        if fits and tensor.datatype == datatype:
            return None
        return Failure(
            Code.INTERNAL,
            f"model '{self._model}' gave state output '{tensor.name}' as {tensor.datatype}{format_shape(shape)}, but "
            f"its config says {datatype}{format_shape(dims)}; the sequence keeps the state that it had",
        )

    def _unfilled(self, spec: ModelSequenceBatching.State) -> Tensor:
        dims = spec.initial_state[0].dims if spec.initial_state else [1 if size < 0 else size for size in spec.dims]
        datatype = from_config_name(DataType.Name(spec.data_type))
        return Tensor(spec.input_name, datatype, (*self._batch_dimension, *dims), b"")


def _first_elements(data: bytes, datatype: str, count: int) -> bytes:
    if datatype != "BYTES":
        return data[: count * ELEMENT_BYTES[datatype]]
    end = 0
    for _ in range(count):
        end += 4 + int.from_bytes(data[end : end + 4], "little")
    return data[:end]
