"""What a replica of the `Trimaran` deployment runs: a gRPC client of the gateway."""

import os

from trimaran.client.endpoint import TOKEN_VARIABLE, Endpoint, Tls, bearer_header
from trimaran.client.grpc import AsyncGrpcClient
from trimaran.model.errors import ServingError, invalid
from trimaran.model.text_files import decode
from trimaran.wire.security.watched import Watched

_File = str | os.PathLike[str] | None


class Client(AsyncGrpcClient):
    """Secrets are named by file and read on the replica's node, since Serve stores a deployment's arguments."""

    token_advice = f"give Trimaran.bind a token_file, or set {TOKEN_VARIABLE} where its replicas run"

    def __init__(
        self,
        url: str = "localhost:8001",
        *,
        token_file: _File = None,
        tls_ca: _File = None,
        tls_cert: _File = None,
        tls_key: _File = None,
    ) -> None:
        ca_file, cert_file, key_file = (os.fspath(file) if file else None for file in (tls_ca, tls_cert, tls_key))
        tls = Tls(ca_file, cert_file, key_file, ("tls_ca", "tls_cert", "tls_key"))
        endpoint = _endpoint(url, tls if ca_file or cert_file or key_file else None)
        if token_file:
            super().__init__(endpoint, Watched({"token_file": os.fspath(token_file)}, _read_token).current)
        else:
            token = os.environ.get(TOKEN_VARIABLE)
            super().__init__(endpoint, (bearer_header(token, TOKEN_VARIABLE) if token else {}).copy)


def _endpoint(url: str, tls: Tls | None) -> Endpoint:
    wrong = invalid(f"url must look like localhost:8001, or https://example.com:8001 for TLS, not {url!r}")
    try:
        endpoint = Endpoint.parse(url, tls)
    except ServingError:
        raise wrong from None
    if endpoint.prefix:
        raise wrong
    return endpoint


def _read_token(contents: bytes) -> dict[str, str]:
    return bearer_header(decode(contents, "token_file"), "token_file")
