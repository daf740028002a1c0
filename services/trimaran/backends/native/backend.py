"""Hands each batch to a shared library, and checks what comes back."""

import ctypes
import json
import os
from math import prod

import numpy as np

from trimaran.backends.batched import BatchedBackend
from trimaran.backends.config import model_dims, model_inputs, model_outputs
from trimaran.backends.interface import Config, Instance, InstanceBrokenError
from trimaran.backends.native import abi
from trimaran.backends.parameters import Parameters, load_error, model_path
from trimaran.model.datatypes import ELEMENT_BYTES, TYPE_NUMBERS, datatype_of, from_config_name, numpy_dtype
from trimaran.model.errors import ServingError, internal, invalid
from trimaran.model.tensor import Array, format_shape, pack_strings

_UNSET = -1  # as a rank


class NativeBackend(BatchedBackend):
    def load_runtime(self, config: Config, instance: Instance) -> None:
        path = model_path(self.model, config, "model.so")
        for tensor in (*config["input"], *config["output"]):
            if len(model_dims(tensor)) + (config["max_batch_size"] > 0) > abi.MAX_RANK:
                raise load_error(self.model, f"tensor '{tensor['name']}' has more than {abi.MAX_RANK} dimensions")
        try:
            self._library = abi.open_library(path)
        except OSError as error:
            raise load_error(self.model, f"{path.name}: {str(error).removeprefix(f'{path}: ')}") from None

        outputs = model_outputs(config)
        self._input_names = model_inputs(config)
        self._datatypes = {name: from_config_name(tensor["data_type"]) for name, tensor in outputs.items()}
        self._output_positions = {name: position for position, name in enumerate(outputs)}
        self._inputs = (abi.Tensor * len(self._input_names))(*(abi.Tensor(name.encode()) for name in self._input_names))
        self._outputs = (abi.Tensor * len(outputs))(
            *(abi.Tensor(name.encode(), TYPE_NUMBERS[datatype]) for name, datatype in self._datatypes.items())
        )
        self._error = ctypes.create_string_buffer(abi.ERROR_BYTES)
        self._state = ctypes.c_void_p()

        parameters = [
            abi.Parameter(key.encode(), value.encode()) for key, value in Parameters(self.model, config).values.items()
        ]
        setup = abi.Setup(
            self.model.name.encode(),
            instance.name.encode(),
            os.fsencode(self.model.version_folder),
            json.dumps(config).encode(),
            (abi.Parameter * len(parameters))(*parameters),
            len(parameters),
            instance.threads,
            instance.device_id if instance.kind == "GPU" else -1,
        )
        if status := self._library.trimaran_create(setup, ctypes.byref(self._state), self._error):
            raise load_error(self.model, f"trimaran_create failed: {self._take_error(status)}")

    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        # Held until the outputs are copied, as one of them may point into an input.
        buffers = [
            _describe(slot, inputs.get(name)) for slot, name in zip(self._inputs, self._input_names, strict=True)
        ]
        for slot in self._outputs:
            slot.rank, slot.data, slot.size_bytes = _UNSET, None, 0
        if status := self._library.trimaran_execute(
            self._state, self._inputs, len(buffers), self._outputs, len(self._outputs), self._error
        ):
            message = f"model '{self.model.name}' failed: {self._take_error(status)}"
            if status == abi.BROKEN:
                raise InstanceBrokenError(message)
            raise invalid(message) if status == abi.INVALID else internal(message)
        return [self._read(name) for name in output_names]

    def close(self) -> None:
        self._library.trimaran_destroy(self._state)

    def _take_error(self, status: int) -> str:
        text = self._error.value.decode(errors="backslashreplace")
        ctypes.memset(self._error, 0, abi.ERROR_BYTES)
        return text or f"it returned status {status} and gave no cause"

    def _read(self, name: str) -> Array:
        slot, datatype = self._outputs[self._output_positions[name]], self._datatypes[name]
        if not 0 <= slot.rank <= abi.MAX_RANK:
            raise self._bad_output(name, "was not set" if slot.rank == _UNSET else f"has rank {slot.rank}")
        shape = slot.shape[: slot.rank]
        if min(shape, default=0) < 0:
            raise self._bad_output(name, f"has shape {format_shape(shape)}")
        if slot.size_bytes and not slot.data:
            raise self._bad_output(name, "has no data")
        if datatype == "BYTES":
            strings = _split(ctypes.string_at(slot.data, slot.size_bytes))
            if strings is not None and len(strings) == prod(shape):
                return np.array(strings, object).reshape(shape)
        elif slot.size_bytes == prod(shape) * ELEMENT_BYTES[datatype]:
            array = np.empty(shape, numpy_dtype(datatype))
            ctypes.memmove(array.ctypes.data, slot.data, slot.size_bytes)
            return array
        raise self._bad_output(
            name, f"has {slot.size_bytes} bytes, which are not a {datatype} tensor of shape {format_shape(shape)}"
        )

    def _bad_output(self, name: str, problem: str) -> ServingError:
        return internal(f"output '{name}' of model '{self.model.name}' {problem}: correct its trimaran_execute")


def _describe(slot: abi.Tensor, array: Array | None) -> Array | None:
    """Returns the memory that the slot now points to."""
    if array is None:
        slot.rank, slot.data, slot.size_bytes = _UNSET, None, 0
        return None
    slot.datatype = TYPE_NUMBERS[datatype_of(array.dtype)]
    slot.rank = array.ndim
    slot.shape[: array.ndim] = array.shape
    if array.dtype.hasobject:
        array = np.frombuffer(pack_strings(array.flat), np.uint8)
    elif not (array.flags.aligned and array.flags.c_contiguous):
        array = array.copy()
    slot.data, slot.size_bytes = array.ctypes.data, array.nbytes
    return array


def _split(packed: bytes) -> list[bytes] | None:
    """None unless the last element ends where the data does."""
    strings = []
    end = 0
    while end < len(packed):
        start = end + 4
        end = start + int.from_bytes(packed[end:start], "little")
        strings.append(packed[start:end])
    return strings if end == len(packed) else None
