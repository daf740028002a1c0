"""The gRPC methods: the inference service, health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from trimaran.gateway.core import Gateway, HeaderRules
from trimaran.gateway.grpc.infer import GrpcInference, StreamInfer, UnaryInfer
from trimaran.gateway.grpc.on_demand import loading_first
from trimaran.gateway.grpc.rpc import Rpc, Stream, not_one_request, parse
from trimaran.gateway.management import Management
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.errors import Code, ServingError, unavailable
from trimaran.wire.proto import POOL
from trimaran.wire.proto import inference_pb2 as pb
from trimaran.wire.tasks import spawn

_INFERENCE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = "grpc.health.v1.Health"
_WATCH_INTERVAL_S = 1


class Servicer:
    def __init__(self, gateway: Gateway) -> None:
        options = gateway.options.grpc
        self._rules = HeaderRules(options.restricted, options.header_forward_pattern, "triton-grpc-protocol-")
        inference = GrpcInference(gateway, self._rules)
        self._calls = calls = Management(gateway)
        unary: dict[str, tuple[str, Callable[[Any], Awaitable[Message]]]] = {
            "ServerLive": ("health", calls.server_live),
            "ServerReady": ("health", calls.server_ready),
            "ModelReady": ("health", calls.model_ready),
            "ServerMetadata": ("metadata", calls.server_metadata),
            "ModelMetadata": ("metadata", calls.model_metadata),
            "ModelConfig": ("model-config", calls.model_config),
            "ModelStatistics": ("statistics", calls.model_statistics),
            "RepositoryIndex": ("model-repository", calls.repository_index),
            "RepositoryModelLoad": ("model-repository", calls.repository_model_load),
            "RepositoryModelUnload": ("model-repository", calls.repository_model_unload),
            "SystemSharedMemoryStatus": ("shared-memory", calls.system_shared_memory_status),
            "SystemSharedMemoryRegister": ("shared-memory", calls.system_shared_memory_register),
            "SystemSharedMemoryUnregister": ("shared-memory", calls.system_shared_memory_unregister),
            "CudaSharedMemoryStatus": ("shared-memory", calls.cuda_shared_memory_status),
            "CudaSharedMemoryRegister": ("shared-memory", calls.cuda_shared_memory_register),
            "CudaSharedMemoryUnregister": ("shared-memory", calls.cuda_shared_memory_unregister),
            "TraceSetting": ("trace", calls.trace_setting),
            "LogSettings": ("logging", calls.log_settings),
        }
        infer = loading_first(gateway.on_demand, partial(UnaryInfer, inference))
        stream_infer = loading_first(gateway.on_demand, partial(StreamInfer, inference))
        reflect = partial(_Reflection, _reflection_servicer())
        # Each method's category, as --grpc-restricted-protocol names it, and how to open it.
        methods: dict[str, tuple[str, Callable[[Stream], Rpc]]] = {
            f"/{_INFERENCE.full_name}/ModelInfer": ("inference", infer),
            f"/{_INFERENCE.full_name}/ModelStreamInfer": ("inference", stream_infer),
            f"/{_HEALTH}/Check": ("health", partial(_Unary, health_pb2.HealthCheckRequest, self._check_health)),
            f"/{_HEALTH}/Watch": ("health", partial(_Watch, health_pb2.HealthCheckRequest, self._check_health)),
            "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": ("", reflect),
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": ("", reflect),
        }
        for name, (category, call) in unary.items():
            request_type = GetMessageClass(_INFERENCE.methods_by_name[name].input_type)
            methods[f"/{_INFERENCE.full_name}/{name}"] = (category, partial(_Unary, request_type, call))
        self._methods = {path.encode(): method for path, method in methods.items()}

    def open(self, path: bytes, stream: Stream) -> Rpc:
        """Raises ServingError."""
        method = self._methods.get(path)
        if method is None:
            raise ServingError(Code.UNIMPLEMENTED, f"there is no method '{path.decode(errors='replace')}'")
        if self._rules.required and (key := self._rules.missing_key(method[0], stream.headers)):
            raise unavailable(f"This protocol is restricted, expecting header '{key}'")
        return method[1](stream)

    async def _check_health(self, request: Any) -> Any:
        if request.service not in ("", _INFERENCE.full_name):
            raise ServingError(Code.NOT_FOUND, f"there is no service '{request.service}'; leave the name empty")
        is_ready = (await self._calls.server_ready(pb.ServerReadyRequest())).ready
        return health_pb2.HealthCheckResponse(status="SERVING" if is_ready else "NOT_SERVING")


class _Unary(Rpc):
    """A call that a coroutine answers."""

    def __init__(self, request_type: type[Message], call: Callable[[Any], Awaitable[Message]], stream: Stream) -> None:
        self._request_type = request_type
        self._call = call
        self._stream = stream
        self._task: asyncio.Task[None] | None = None

    def receive(self, message: bytes) -> None:
        if self._task:
            raise not_one_request()
        self._task = spawn(self._run(parse(self._request_type, message)))

    def half_closed(self) -> None:
        if not self._task:
            raise not_one_request()

    def cancelled(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self, request: Message) -> None:
        try:
            await self._answer(request)
        except Exception as error:
            self._stream.finish(as_serving_error(error).failure)
        else:
            self._stream.finish()

    async def _answer(self, request: Message) -> None:
        self._stream.send([(await self._call(request)).SerializeToString()])


class _Watch(_Unary):
    """Answers again whenever the answer changes."""

    async def _answer(self, request: Message) -> None:
        previous = None
        while True:
            if (answer := await self._call(request)) != previous:
                self._stream.send([answer.SerializeToString()])
            previous = answer
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def shut_down(self) -> None:
        self.cancelled()
        self._stream.finish(unavailable("Server is stopping").failure)


class _Reflection(Rpc):
    def __init__(self, servicer: Any, stream: Stream) -> None:
        self._servicer = servicer
        self._stream = stream

    def receive(self, message: bytes) -> None:
        request = parse(reflection_pb2.ServerReflectionRequest, message)
        for response in self._servicer.ServerReflectionInfo([request], None):
            self._stream.send([response.SerializeToString()])
        if self._stream.is_congested:
            self._stream.pause_reading()

    def drained(self) -> None:
        self._stream.resume_reading()

    def half_closed(self) -> None:
        self._stream.finish()

    def shut_down(self) -> None:
        self._stream.finish(unavailable("Server is stopping").failure)


def _reflection_servicer() -> Any:
    for module in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    return reflection.ReflectionServicer([_INFERENCE.full_name, _HEALTH, reflection.SERVICE_NAME], POOL)
