"""`Remote` over gRPC, for a server whose HTTP port is closed or unknown."""

import ssl
from pathlib import Path
from typing import Any

import grpc

from trimaran.analyzer.endpoint import Target
from trimaran.analyzer.remote import TOKEN_ADVICE, Document
from trimaran.model.errors import Code, ServingError
from trimaran.wire.config_json import message_to_dict
from trimaran.wire.proto import inference_pb2

_OPTIONS = [("grpc.enable_http_proxy", 0)]  # the load goes straight to the server, and so must this


class GrpcRemote:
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
                call: Any = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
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
        if not (tls := endpoint.tls):
            return grpc.insecure_channel(endpoint.authority, _OPTIONS)
        # Left to itself, grpcio trusts the authorities that it ships with, and not the system's.
        files = (tls.ca_file or ssl.get_default_verify_paths().cafile, tls.key_file or tls.cert_file, tls.cert_file)
        credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
        return grpc.secure_channel(endpoint.authority, credentials, _OPTIONS)
