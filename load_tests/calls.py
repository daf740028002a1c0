"""A question as the exact bytes that the load generator repeats, checked by value before any timing."""

import json
import struct
from dataclasses import dataclass

import grpc
import numpy as np
from tritonclient.grpc import service_pb2  # type: ignore[import-untyped]

from load_tests.models import Question
from load_tests.servers import HOST, BenchmarkError, Server
from trimaran.analyzer.binary_http import HEADER_LENGTH, http_outputs, http_request
from trimaran.model.tensor import Tensor, from_array, to_array

_GRPC_PATH = "/inference.GRPCInferenceService/ModelInfer"
_GRPC_PREFIX = struct.Struct(">BI")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Call:
    url: str
    is_grpc: bool
    headers: dict[str, str]
    body: bytes
    answer_bytes: int  # the size of the right answer's body


def checked_call(server: Server, protocol: str, model: str, question: Question) -> Call:
    """Make the call once. Raises BenchmarkError unless the answer is right."""
    inputs = [from_array(name, array) for name, array in question.inputs.items()]
    call, outputs = {"http": _call_http, "grpc": _call_grpc}[protocol](server, model, inputs)
    received = {output.name: output for output in outputs}
    for name, expected in question.expected.items():
        output = received.get(name)
        if output is None or output.shape != expected.shape or len(output.data) != expected.nbytes:
            raise BenchmarkError(f"{model} over {protocol} gave {output} for {name}, of shape {expected.shape}")
        if not (error := np.abs(to_array(output) - expected).max()) <= TOLERANCE:
            raise BenchmarkError(f"{model} over {protocol} gave a wrong {name}: it is off by {error}")
    return call


def _call_http(server: Server, model: str, inputs: list[Tensor]) -> tuple[Call, list[Tensor]]:
    headers, body = http_request(inputs)
    path = f"/v2/models/{model}/infer"

    response, answer = server.http(path, body, headers)
    if response.status != 200:
        raise BenchmarkError(f"{model} over http failed with status {response.status}: {answer!r}")
    end = int(response.getheader(HEADER_LENGTH, len(answer)))
    outputs = http_outputs(json.loads(answer[:end]), answer[end:])
    return Call(f"http://{HOST}:{server.ports['http']}{path}", False, headers, body, len(answer)), outputs


def _call_grpc(server: Server, model: str, inputs: list[Tensor]) -> tuple[Call, list[Tensor]]:
    message = service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in inputs],
        raw_input_contents=[bytes(each.data) for each in inputs],
    ).SerializeToString()
    address = f"{HOST}:{server.ports['grpc']}"

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer: bytes = channel.unary_unary(_GRPC_PATH)(message, timeout=60, wait_for_ready=True)
        except grpc.RpcError as error:
            raise BenchmarkError(f"{model} over grpc failed: {error}") from error
    response = service_pb2.ModelInferResponse.FromString(answer)
    outputs = [
        Tensor(output.name, output.datatype, tuple(output.shape), data)
        for output, data in zip(response.outputs, response.raw_output_contents, strict=False)
    ]
    headers = {"content-type": "application/grpc", "te": "trailers"}
    body = _GRPC_PREFIX.pack(0, len(message)) + message
    return Call(f"http://{address}{_GRPC_PATH}", True, headers, body, _GRPC_PREFIX.size + len(answer)), outputs
