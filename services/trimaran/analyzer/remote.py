"""Blocking questions to a server. Only metadata is asked of every server: the rest are Triton's extensions."""

import http.client
import json
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from trimaran.analyzer.binary_http import HEADER_LENGTH
from trimaran.analyzer.endpoint import Endpoint, Target
from trimaran.analyzer.values import TensorSpec
from trimaran.model.errors import Code, ServingError, invalid

Document = dict[str, Any]
TOKEN_ADVICE = "give a token that may do this with --token-file or $TRIMARAN_TOKEN"


class Remote(Protocol):
    """Each answer is in the form that HTTP gives it. Raises ServingError."""

    target: Target

    def server_metadata(self) -> Document: ...
    def metadata(self) -> Document: ...
    def config(self) -> Document: ...
    def statistics(self) -> Document: ...


@dataclass(frozen=True)
class Description:
    server: str  # its name and version
    takes_binary: bool
    inputs: list[TensorSpec]
    config: Document  # empty if the server does not tell

    @property
    def is_decoupled(self) -> bool:
        return bool(self.config.get("model_transaction_policy", {}).get("decoupled"))

    @property
    def has_sequences(self) -> bool:
        """Whether a client must send them. An iterative sequence is one request."""
        return "sequence_batching" in self.config and not self.config["sequence_batching"].get("iterative_sequence")

    @property
    def has_text_sequence_ids(self) -> bool:
        inputs = self.config.get("sequence_batching", {}).get("control_input", [])
        return any(control.get("data_type") == "TYPE_STRING" for each in inputs for control in each["control"])

    @property
    def steps(self) -> list[str]:
        return [step["model_name"] for step in self.config.get("ensemble_scheduling", {}).get("step", [])]

    def is_batched(self, spec: TensorSpec) -> bool:
        return spec.shape[:1] == (-1,) and bool(self.config.get("max_batch_size", not self.config))


def _input_specs(remote: Remote) -> list[TensorSpec]:
    try:
        return msgspec.convert(remote.metadata()["inputs"], list[TensorSpec], strict=False)
    except (KeyError, msgspec.ValidationError) as error:
        raise _not_a_server(remote.target.endpoint) from error


def describe(remote: Remote) -> Description:
    inputs = _input_specs(remote)
    server: Document = {}
    config: Document = {}
    with suppress(ServingError):
        server = remote.server_metadata()
    with suppress(ServingError):
        config = remote.config()
    optional = {each["name"] for each in config.get("input", []) if each.get("optional")}
    inputs = [msgspec.structs.replace(spec, is_optional=spec.name in optional) for spec in inputs]
    name = f"{server.get('name', '')} {server.get('version', '')}".strip()
    return Description(name, not server or "binary_tensor_data" in server.get("extensions", []), inputs, config)


class HttpRemote:
    def __init__(self, target: Target) -> None:
        self.target = target

    def server_metadata(self) -> Document:
        return self.call("/v2")[0]

    def metadata(self) -> Document:
        return self.call(self.target.path)[0]

    def config(self) -> Document:
        return self.call(f"{self.target.path}/config")[0]

    def statistics(self) -> Document:
        return self.call(f"{self.target.path}/stats")[0]

    def is_ready(self) -> bool:
        with suppress(ServingError):
            return fetch(self.target.endpoint, f"{self.target.path}/ready")[0].status == http.client.OK
        return False

    def call(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[Document, bytes]:
        """The answer's JSON, and the bytes that follow it."""
        response, answer = fetch(self.target.endpoint, path, body, headers)
        if response.status != http.client.OK:
            raise ServingError(Code.UNKNOWN, refusal(response.status, answer))
        try:
            json_bytes = int(response.getheader(HEADER_LENGTH, len(answer)))
            return dict(json.loads(answer[:json_bytes] or "{}")), answer[json_bytes:]
        except (TypeError, ValueError) as error:
            raise _not_a_server(self.target.endpoint) from error


def fetch(
    endpoint: Endpoint, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
) -> tuple[http.client.HTTPResponse, bytes]:
    """GET, or POST if there is a body."""
    host, port, timeout_s = endpoint.host, endpoint.port, endpoint.timeout_s
    connection = (
        http.client.HTTPSConnection(host, port, timeout=timeout_s, context=endpoint.tls.context())
        if endpoint.tls
        else http.client.HTTPConnection(host, port, timeout=timeout_s)
    )
    try:
        with closing(connection):
            method = "GET" if body is None else "POST"
            connection.request(method, endpoint.prefix + path, body, endpoint.headers | (headers or {}))
            response = connection.getresponse()
            return response, response.read()
    except OSError as error:
        raise endpoint.unreachable(error) from error
    except http.client.HTTPException as error:
        raise _not_a_server(endpoint) from error


def refusal(status: int, body: bytes) -> str:
    """The message of an answer whose status is not 200."""
    message = f"HTTP status {status}"
    with suppress(KeyError, TypeError, ValueError):
        message = str(json.loads(body)["error"])
    return f"{message}; {TOKEN_ADVICE}" if status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN) else message


def _not_a_server(endpoint: Endpoint) -> ServingError:
    return invalid(f"{endpoint} did not answer as an inference server does; --url needs its HTTP port, not gRPC")
