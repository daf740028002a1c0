"""The client over HTTP. Tensors travel in binary, since JSON cannot carry every type."""

import http.client
import json
from contextlib import closing, suppress

from trimaran.client.endpoint import TOKEN_ADVICE, Endpoint, Target
from trimaran.client.metadata import Document
from trimaran.model.errors import Code, ServingError
from trimaran.model.request import Parameter
from trimaran.model.tensor import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"


class HttpClient:
    """Its calls block."""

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

    def infer(self, inputs: list[Tensor]) -> list[Tensor]:
        headers, body = http_request(inputs)
        return http_outputs(*self.call(f"{self.target.path}/infer", body, headers))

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
            raise self.target.endpoint.not_a_server() from error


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
        raise endpoint.not_a_server() from error


def answers_ok(endpoint: Endpoint, path: str) -> bool:
    with suppress(ServingError):
        return fetch(endpoint, path)[0].status == http.client.OK
    return False


def refusal(status: int, body: bytes) -> str:
    """The message of an answer whose status is not 200."""
    message = f"HTTP status {status}"
    with suppress(KeyError, TypeError, ValueError):
        message = str(json.loads(body)["error"])
    return f"{message}; {TOKEN_ADVICE}" if status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN) else message


def http_request(inputs: list[Tensor], /, **parameters: Parameter) -> tuple[dict[str, str], bytes]:
    """The headers and the body, with tensors in binary both ways."""
    described = [
        {
            "name": each.name,
            "shape": each.shape,
            "datatype": each.datatype,
            "parameters": {"binary_data_size": len(each.data)},
        }
        for each in inputs
    ]
    parameters["binary_data_output"] = True
    header = json.dumps({"inputs": described, "parameters": parameters}, separators=(",", ":"))
    body = b"".join([header.encode(), *(bytes(each.data) for each in inputs)])
    return {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}, body


def http_outputs(document: Document, data: bytes) -> list[Tensor]:
    """From an answer's JSON, and the bytes that follow it."""
    outputs = []
    end = 0
    for output in document.get("outputs", []):
        start, end = end, end + output.get("parameters", {}).get("binary_data_size", 0)
        outputs.append(Tensor(output["name"], output["datatype"], tuple(output["shape"]), data[start:end]))
    return outputs
