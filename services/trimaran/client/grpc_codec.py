"""Between dicts of numpy arrays and the protocol's gRPC messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trimaran.model.errors import invalid
from trimaran.model.request import Parameters
from trimaran.model.tensor import Array, Tensor, from_array, to_array
from trimaran.wire.proto.inference_pb2 import InferParameter, ModelInferRequest, ModelInferResponse

SERVICE = "/inference.GRPCInferenceService"


@dataclass(frozen=True)
class Call:
    """All of a request but its inputs. Ray Serve resolves a pending input only if it is an argument of its own."""

    model: str
    version: str = ""
    outputs: Sequence[str] | None = None
    parameters: Parameters | None = None
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    timeout_s: float | None = None


def encode_request(call: Call, inputs: object) -> ModelInferRequest:
    """Raises ServingError."""
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise invalid(f"the inputs of '{call.model}' must be a dict from names to arrays, not {type(inputs).__name__}")
    if isinstance(call.outputs, str):
        raise invalid(f"outputs must be a list of names, such as [{call.outputs!r}]")
    sequence = {name: getattr(call, name) for name in ("sequence_id", "sequence_start", "sequence_end")}
    parameters = (call.parameters or {}) | {name: value for name, value in sequence.items() if value}
    tensors = [_tensor(name, value) for name, value in inputs.items()]
    return infer_request(call.model, call.version, tensors, parameters, call.outputs or ())


def infer_request(
    model: str, version: str, tensors: list[Tensor], parameters: Parameters, outputs: Sequence[str] = ()
) -> ModelInferRequest:
    return ModelInferRequest(
        model_name=model,
        model_version=version,
        parameters={name: _parameter(name, value) for name, value in parameters.items()},
        inputs=[{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in tensors],
        outputs=[{"name": name} for name in outputs],
        raw_input_contents=[bytes(each.data) for each in tensors],
    )


def decode_outputs(response: ModelInferResponse) -> dict[str, Array]:
    return {
        output.name: to_array(Tensor(output.name, output.datatype, tuple(output.shape), data))
        for output, data in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def _tensor(name: str, value: object) -> Tensor:
    try:
        array = np.asarray(value)
        if array.dtype == object and not all(isinstance(each, str | bytes) for each in array.flat):
            raise TypeError("an array of objects may hold only str and bytes")
        return from_array(name, array)
    except (TypeError, ValueError) as error:
        raise invalid(f"input '{name}' is not a tensor: {error}") from None


def _parameter(name: str, value: object) -> InferParameter:
    match value.item() if isinstance(value, np.generic) else value:
        case bool(flag):
            return InferParameter(bool_param=flag)
        case int(number) if -(2**63) <= number < 2**63:
            return InferParameter(int64_param=number)
        case int(number) if 0 <= number < 2**64:
            return InferParameter(uint64_param=number)
        case float(real):
            return InferParameter(double_param=real)
        case str(text):
            return InferParameter(string_param=text)
    raise invalid(f"parameter '{name}' must be a bool, an int of 64 bits, a float or a str, not {value!r}")
