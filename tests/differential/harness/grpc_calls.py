"""Calls over gRPC, built from the messages that NVIDIA's client ships."""

import json
from dataclasses import dataclass, replace

import grpc
from google.protobuf import json_format, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from tests.differential.harness.answers import Answer
from tests.differential.harness.steps import TIMEOUT_S, Step
from tests.differential.harness.tensors import encode, values

INFERENCE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
METHODS = {
    **INFERENCE.methods_by_name,
    "Check": health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name["Check"],
}
PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


@dataclass(frozen=True)
class Rpc(Step):
    method: str
    requests: tuple
    metadata: tuple = ()
    compression: grpc.Compression | None = None
    deadline_s: float = TIMEOUT_S

    def with_options(self, **options):
        return replace(self, **options)

    def send(self, target):
        method = METHODS[self.method]
        opener = target.channel.stream_stream if method.server_streaming else target.channel.unary_unary
        call = opener(
            f"/{method.containing_service.full_name}/{method.name}",
            lambda request: request.SerializeToString(),
            message_factory.GetMessageClass(method.output_type).FromString,
        )
        options = {"metadata": self.metadata, "compression": self.compression, "timeout": self.deadline_s}
        responses, status, errors = [], "OK", []
        try:
            if method.server_streaming:
                responses.extend(call(iter(self.requests), **options))
            else:
                responses.append(call(self.requests[0], **options))
        except grpc.RpcError as error:
            status, errors = error.code().name, [error.details()]
        body = [json_format.MessageToDict(response, preserving_proto_field_name=True) for response in responses]
        if not method.server_streaming:
            body = body[0] if body else None
        if self.view and status == "OK":
            body = self.view(body)
        answer = Answer(status, body, outputs=_outputs(responses) if "Infer" in self.method else {})
        answer.errors += errors
        return answer


def _outputs(responses):
    outputs = {}
    for message in responses:
        response = getattr(message, "infer_response", message)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
            outputs.setdefault(output.name, []).extend(values(output.datatype, raw))
    return outputs


def rpc(method, **fields):
    return Rpc(method, (message_factory.GetMessageClass(METHODS[method].input_type)(**fields),))


def stream(*calls, **metadata):
    """Sends the requests of these ModelInfer calls on one stream, half-closes it, and reads to its end."""
    return Rpc("ModelStreamInfer", tuple(call.requests[0] for call in calls), tuple(metadata.items()))


def _parameters(parameters):
    """A value that is a mapping names its own field, as in {"uint64_param": 1}."""
    return {
        name: value if isinstance(value, dict) else {PARAMETER_FIELDS[type(value)]: value}
        for name, value in (parameters or {}).items()
    }


@dataclass(frozen=True)
class GrpcApi:
    """The calls that both protocols have. `HttpApi` has the same methods."""

    name: str
    typed: bool = False

    def infer(self, model, *inputs, version="", outputs=None, parameters=None, id=None, headers=None):
        tensors, raw = [], []
        for tensor in inputs:
            fields = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.dims}
            if self.typed:
                flat = map(encode, tensor.flat) if tensor.datatype == "BYTES" else tensor.flat
                fields["contents"] = {CONTENTS_FIELDS[tensor.datatype]: flat}
            elif tensor.data is not None:
                raw.append(tensor.raw)
            tensors.append(fields | {"parameters": _parameters(tensor.parameters)})
        return rpc(
            "ModelInfer",
            model_name=model,
            model_version=version,
            id=id,
            parameters=_parameters(parameters),
            inputs=tensors,
            raw_input_contents=raw,
            outputs=[{"name": name, "parameters": _parameters(options)} for name, options in (outputs or {}).items()],
        ).with_options(metadata=tuple((headers or {}).items()))

    def live(self):
        return rpc("ServerLive").holds({"live": True})

    def ready(self):
        return rpc("ServerReady").holds({"ready": True})

    def server_metadata(self):
        return rpc("ServerMetadata")

    def model_ready(self, model, version=""):
        return (
            rpc("ModelReady", name=model, version=version)
            .viewed(lambda body: {"ready": False} | body)
            .holds({"ready": True})
        )

    def model_unready(self, model, version=""):
        return self.model_ready(model, version).holds({"ready": False})

    def metadata(self, model, version=""):
        return rpc("ModelMetadata", name=model, version=version)

    def config(self, model, version=""):
        return rpc("ModelConfig", name=model, version=version)

    def statistics(self, model=None, version=""):
        return rpc("ModelStatistics", name=model, version=version)

    def index(self, *models, ready=False):
        call = rpc("RepositoryIndex", ready=ready)
        return call.viewed(lambda body: [entry for entry in body.get("models", []) if entry["name"] in models])

    def load(self, model, config=None, files=None):
        parameters = {"config": json.dumps(config)} if config else {}
        parameters |= {f"file:{path}": {"bytes_param": content} for path, content in (files or {}).items()}
        return rpc("RepositoryModelLoad", model_name=model, parameters=_parameters(parameters))

    def unload(self, model, **parameters):
        return rpc("RepositoryModelUnload", model_name=model, parameters=_parameters(parameters))

    def register(self, region, key, byte_size, offset=0):
        return rpc("SystemSharedMemoryRegister", name=region, key=key, offset=offset, byte_size=byte_size)

    def unregister(self, region="", kind="system"):
        return rpc(f"{kind.title()}SharedMemoryUnregister", name=region)

    def regions(self, region="", kind="system"):
        return rpc(f"{kind.title()}SharedMemoryStatus", name=region)

    def logging(self, **settings):
        fields = PARAMETER_FIELDS | {int: "uint32_param"}
        return rpc("LogSettings", settings={name: {fields[type(value)]: value} for name, value in settings.items()})

    def tracing(self, model="", **settings):
        """None clears a setting."""
        lists = {name: [value] if isinstance(value, str) else value for name, value in settings.items()}
        return rpc("TraceSetting", model_name=model, settings={name: {"value": lists[name]} for name in lists})


GRPC = GrpcApi("grpc")
GRPC_TYPED = GrpcApi("grpc typed", typed=True)
