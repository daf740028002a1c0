"""The client over gRPC: blocking calls for metadata, and asyncio calls for inference."""

import re
import ssl
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc

from trimaran.client.endpoint import TOKEN_ADVICE, Endpoint, Target, Tls
from trimaran.client.grpc_codec import SERVICE, Call, decode_outputs, encode_request
from trimaran.client.metadata import Document
from trimaran.model.errors import Code, ServingError
from trimaran.model.tensor import Array
from trimaran.wire.config_json import message_to_dict
from trimaran.wire.proto import inference_pb2
from trimaran.wire.proto.inference_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse

_ERRORS_AS_STATUS = ("triton_grpc_error", "true")  # or a stream's errors come as text, with no code
_CONNECTION_ERROR = re.compile("last error:|resolving|lookup failed")  # gRPC's words, not the server's
_OPTIONS = [("grpc.enable_http_proxy", 0)]
_LONG_LIVED_OPTIONS = [
    *_OPTIONS,
    ("grpc.lb_policy_name", "round_robin"),  # over every gateway that the name resolves to
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default, a server that is back may go unnoticed for two minutes
]


class GrpcClient:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._model = {"name": target.model.encode(errors="backslashreplace").decode(), "version": target.version}

    def server_metadata(self) -> Document:
        return self._call("ServerMetadata")

    def metadata(self) -> Document:
        return self._call("ModelMetadata", **self._model)

    def config(self) -> Document:
        return dict(self._call("ModelConfig", **self._model).get("config", {}))

    def statistics(self) -> Document:
        return self._call("ModelStatistics", **self._model)

    def _call(self, method: str, **fields: Any) -> Document:
        endpoint = self.target.endpoint
        request = getattr(inference_pb2, f"{method}Request")(**fields).SerializeToString()
        try:
            with self._channel() as channel:
                call: Any = channel.unary_unary(f"{SERVICE}/{method}")
                answer = call(request, timeout=endpoint.timeout_s, metadata=tuple(endpoint.headers.items()))
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or error.code().name
            if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise endpoint.unreachable(TimeoutError()) from error
            if code == grpc.StatusCode.UNAVAILABLE and "CERTIFICATE_VERIFY_FAILED" in details:
                raise endpoint.untrusted("certificate verify failed") from error
            if code == grpc.StatusCode.UNAVAILABLE and "connect" in details:
                raise endpoint.unreachable(OSError(details), "gRPC") from error
            if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                details = f"{details}; {TOKEN_ADVICE}"
            raise ServingError(Code.UNKNOWN, details) from error
        return message_to_dict(getattr(inference_pb2, f"{method}Response").FromString(answer))

    def _channel(self) -> grpc.Channel:
        endpoint = self.target.endpoint
        if not endpoint.tls:
            return grpc.insecure_channel(endpoint.authority, _OPTIONS)
        # Left to itself, grpcio trusts the authorities that it ships with, and not the system's.
        credentials = _credentials(endpoint.tls, ssl.get_default_verify_paths().cafile)
        return grpc.secure_channel(endpoint.authority, credentials, _OPTIONS)


class AsyncGrpcClient:
    """`headers` is asked before each call, since a token may be replaced. Calls raise ServingError."""

    token_advice = TOKEN_ADVICE

    def __init__(self, endpoint: Endpoint, headers: Callable[[], dict[str, str]]) -> None:
        self._endpoint = endpoint
        self._headers = headers
        self._credentials = _credentials(endpoint.tls) if endpoint.tls else None

    async def infer(self, call: Call, inputs: object) -> dict[str, Array]:
        rpc = self._channel.unary_unary(
            f"{SERVICE}/ModelInfer", ModelInferRequest.SerializeToString, ModelInferResponse.FromString
        )
        headers = tuple(self._headers().items())
        try:
            response = await rpc(encode_request(call, inputs), timeout=call.timeout_s, metadata=headers)
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        return decode_outputs(response)

    async def stream(self, call: Call, inputs: object) -> AsyncIterator[dict[str, Array]]:
        rpc = self._channel.unary_stream(
            f"{SERVICE}/ModelStreamInfer", ModelInferRequest.SerializeToString, ModelStreamInferResponse.FromString
        )
        headers = (*self._headers().items(), _ERRORS_AS_STATUS)
        responses = rpc(encode_request(call, inputs), timeout=call.timeout_s, metadata=headers)
        try:
            async for response in responses:
                yield decode_outputs(response.infer_response)
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        finally:
            responses.cancel()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        """Made by the first call, so that it belongs to the event loop that calls run on."""
        if self._credentials:
            return grpc.aio.secure_channel(self._endpoint.authority, self._credentials, _LONG_LIVED_OPTIONS)
        return grpc.aio.insecure_channel(self._endpoint.authority, _LONG_LIVED_OPTIONS)

    def _translate(self, error: grpc.aio.AioRpcError) -> ServingError:
        code = Code.__members__.get(error.code().name, Code.UNKNOWN)
        message = error.details() or error.code().name
        if code == Code.UNAVAILABLE and _CONNECTION_ERROR.search(message):
            message = f"no answer from {self._endpoint}, which must be Trimaran's gRPC address ({message})"
        elif code == Code.UNAUTHENTICATED:
            message += f"; {self.token_advice}"
        elif code == Code.UNIMPLEMENTED:
            message = message.replace("use ModelStreamInfer", "call stream() instead of infer()")
        return ServingError(code, message)


def _credentials(tls: Tls, default_ca_file: str | None = None) -> grpc.ChannelCredentials:
    tls.context()  # gRPC would report a fault in the files only as a failure to connect
    files = (tls.ca_file or default_ca_file, tls.key_file or tls.cert_file, tls.cert_file)
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
