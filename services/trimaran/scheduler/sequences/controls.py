"""The inputs that tell a model about each row's sequence: start, end, ready and the id."""

import struct
from math import prod

from trimaran.model.datatypes import ELEMENT_BYTES, from_config_name
from trimaran.model.errors import invalid
from trimaran.model.tensor import Shape, Tensor, pack_strings, payload
from trimaran.wire.proto.model_config_pb2 import DataType, ModelConfig, ModelSequenceBatching

_Control = ModelSequenceBatching.Control
_MAX_IDS = {"INT32": 2**31 - 1, "UINT32": 2**32 - 1, "INT64": 2**63 - 1, "UINT64": 2**64 - 1}
_MAX_ID_BYTES = 128


class Controls:
    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name
        self._shape = (1, 1) if config.max_batch_size else (1,)
        self._id_name = self._id_datatype = ""
        flags: dict[int, list[Tensor]] = {}  # by kind: the tensor for false, and the one for true
        for tensor in config.sequence_batching.control_input:
            for control in tensor.control:
                if control.kind == _Control.CONTROL_SEQUENCE_CORRID:
                    self._id_name = tensor.name
                    self._id_datatype = from_config_name(DataType.Name(control.data_type))
                else:
                    flags[control.kind] = _false_and_true(tensor.name, control, self._shape)

        def flag_inputs(start: bool, end: bool, ready: bool) -> list[Tensor]:
            values: dict[int, bool] = {
                _Control.CONTROL_SEQUENCE_START: start,
                _Control.CONTROL_SEQUENCE_END: end,
                _Control.CONTROL_SEQUENCE_READY: ready,
            }
            return [pair[values[kind]] for kind, pair in flags.items()]

        # The inputs of a row that holds a request, by its start flag and then its end flag.
        self.flags = [[flag_inputs(start, end, True) for end in (False, True)] for start in (False, True)]
        self.not_ready = flag_inputs(False, False, False) + self.identify("" if self.ids_are_strings else 0)

    @property
    def ids_are_strings(self) -> bool:
        return self._id_datatype == "BYTES"

    def identify(self, sequence_id: int | str) -> list[Tensor]:
        """The id's input, if the model has one. Raises ServingError for an id that it would take for another."""
        if isinstance(sequence_id, str) and len(sequence_id.encode()) > _MAX_ID_BYTES:
            raise invalid(f"string correlation ID cannot be longer than {_MAX_ID_BYTES} characters, in UTF-8 bytes")
        if not self._id_name:
            return []
        if self.ids_are_strings:
            if not isinstance(sequence_id, str):
                raise self._misfit(sequence_id, "a string")
            data = pack_strings([sequence_id.encode()])
        else:
            largest = _MAX_IDS[self._id_datatype]
            if isinstance(sequence_id, str) or not 0 <= sequence_id <= largest:
                raise self._misfit(sequence_id, f"an integer from 1 to {largest}")
            data = sequence_id.to_bytes(ELEMENT_BYTES[self._id_datatype], "little")
        return [Tensor(self._id_name, self._id_datatype, self._shape, data)]

    def _misfit(self, sequence_id: int | str, wanted: str) -> Exception:
        return invalid(
            f"the correlation ID {sequence_id!r} does not fit control input '{self._id_name}' of model "
            f"'{self._model}'; make sequence_id {wanted}"
        )


def zeros(name: str, datatype: str, shape: Shape) -> Tensor:
    """Zero bytes also stand for empty strings: each is only its 4-byte length."""
    return Tensor(name, datatype, shape, payload(bytes(prod(shape) * (ELEMENT_BYTES[datatype] or 4))))


def _false_and_true(name: str, control: _Control, shape: Shape) -> list[Tensor]:
    if control.int32_false_true:
        return [Tensor(name, "INT32", shape, struct.pack("<i", value)) for value in control.int32_false_true]
    if control.fp32_false_true:
        return [Tensor(name, "FP32", shape, struct.pack("<f", value)) for value in control.fp32_false_true]
    return [Tensor(name, "BOOL", shape, bytes([value])) for value in control.bool_false_true]
