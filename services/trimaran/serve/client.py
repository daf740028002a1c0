"""What a replica of the `Trimaran` deployment runs: a gRPC client of the gateway."""

import os
import re
import ssl
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path

import grpc

from trimaran.analyzer.endpoint import Endpoint, Tls
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.model.tensor import Array
from trimaran.model.text_files import decode
from trimaran.serve.codec import Call, decode_outputs, encode_request
from trimaran.wire.proto.inference_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse
from trimaran.wire.security.watched import Watched

_SERVICE = "/inference.GRPCInferenceService"
_TOKEN_VARIABLE = "TRIMARAN_TOKEN"
_ERRORS_AS_STATUS = ("triton_grpc_error", "true")  # or a stream's errors come as text, with no code
_OWN_COMPLAINT = re.compile("last error:|resolving|lookup failed")  # gRPC's words, not the server's
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.lb_policy_name", "round_robin"),  # over every gateway that the name resolves to
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default, a server that is back may go unnoticed for two minutes
]

_File = str | os.PathLike[str] | None


class Client:
    """Secrets are named by file and read on the replica's node, since Serve stores a deployment's arguments."""

    def __init__(
        self,
        url: str = "localhost:8001",
        *,
        token_file: _File = None,
        tls_ca: _File = None,
        tls_cert: _File = None,
        tls_key: _File = None,
    ) -> None:
        files = [os.fspath(file) if file else None for file in (tls_ca, tls_cert, tls_key)]
        self._endpoint = _endpoint(url, Tls(*files) if any(files) else None)
        self._credentials = _credentials(self._endpoint.tls) if self._endpoint.tls else None
        self._token_file = Watched({"token_file": os.fspath(token_file)}, _read_token) if token_file else None
        token = "" if token_file else os.environ.get(_TOKEN_VARIABLE, "")
        self._variable_token = token and _clean_token(token, _TOKEN_VARIABLE)

    async def infer(self, call: Call, inputs: object) -> dict[str, Array]:
        rpc = self._channel.unary_unary(
            f"{_SERVICE}/ModelInfer", ModelInferRequest.SerializeToString, ModelInferResponse.FromString
        )
        try:
            response = await rpc(encode_request(call, inputs), timeout=call.timeout_s, metadata=self._headers())
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        return decode_outputs(response)

    async def stream(self, call: Call, inputs: object) -> AsyncIterator[dict[str, Array]]:
        rpc = self._channel.unary_stream(
            f"{_SERVICE}/ModelStreamInfer", ModelInferRequest.SerializeToString, ModelStreamInferResponse.FromString
        )
        headers = (*self._headers(), _ERRORS_AS_STATUS)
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
            return grpc.aio.secure_channel(self._endpoint.authority, self._credentials, _CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(self._endpoint.authority, _CHANNEL_OPTIONS)

    def _headers(self) -> tuple[tuple[str, str], ...]:
        token = self._token_file.current() if self._token_file else self._variable_token
        return (("authorization", f"Bearer {token}"),) if token else ()

    def _translate(self, error: grpc.aio.AioRpcError) -> ServingError:
        code = Code.__members__.get(error.code().name, Code.UNKNOWN)
        message = error.details() or error.code().name
        if code == Code.UNAVAILABLE and _OWN_COMPLAINT.search(message):
            message = f"no answer from {self._endpoint}, which must be Trimaran's gRPC address ({message})"
        elif code == Code.UNAUTHENTICATED:
            message += f"; give Trimaran.bind a token_file, or set {_TOKEN_VARIABLE} where its replicas run"
        elif code == Code.UNIMPLEMENTED:
            message = message.replace("use ModelStreamInfer", "call stream() instead of infer()")
        return ServingError(code, message)


def _endpoint(url: str, tls: Tls | None) -> Endpoint:
    wrong = invalid(f"url must look like localhost:8001, or https://example.com:8001 for TLS, not {url!r}")
    try:
        endpoint = Endpoint.parse(url, tls)
    except ServingError:
        raise wrong from None
    if endpoint.prefix:
        raise wrong
    return endpoint


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    """gRPC would report a fault in the files only as a failure to connect, so `ssl` reads them first."""
    if tls.key_file and not tls.cert_file:
        raise invalid("tls_key needs its certificate in tls_cert")
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError as error:
        raise invalid(f"tls_ca: '{tls.ca_file}' is not a readable PEM certificate ({error})") from None
    try:
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise invalid(
            f"tls_cert and tls_key must be a PEM certificate and its key, with no password ({error})"
        ) from None
    files = (tls.ca_file, tls.key_file or tls.cert_file, tls.cert_file)
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


def _read_token(contents: bytes) -> str:
    return _clean_token(decode(contents, "token_file"), "token_file")


def _clean_token(text: str, source: str) -> str:
    if not (match := re.fullmatch(r"(?i)\s*(?:bearer +)?([!-~]+)\s*", text)):
        raise invalid(f"{source} must hold one token, and nothing else")
    return match[1]
