"""Send one request to a running server, and print the answer."""

import argparse
import http.client
import json
import sys
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
import numpy as np

from trimaran.cli.binary_http import HEADER_LENGTH, http_outputs, http_request
from trimaran.cli.infer_inputs import TensorSpec, parse_inputs
from trimaran.model.errors import Code, ServingError, invalid, unavailable
from trimaran.model.tensor import Array, Tensor, format_shape, to_array

_ROW_PREVIEW_VALUES = 32

_EXAMPLES = """examples:
  trimaran infer embed "a sentence" "another"
  trimaran infer add_sub INPUT0=1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16 INPUT1=@vector.npy
  trimaran infer my_model 'MATRIX=[[1,2],[3,4]]' IMAGE=@photo.jpg --json"""


class _Metadata(msgspec.Struct):
    inputs: list[TensorSpec]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _EXAMPLES
    parser.add_argument("model", help="the model's name")
    values = parser.add_argument(
        "values",
        nargs="+",  # with "*", an option could not come between the model and its values
        default=[],
        metavar="[NAME=]VALUE",
        help="text, numbers with commas, a JSON array, or @FILE (.npy, .json, or any file for a BYTES input). "
        "NAME may be left out if the model has one input. Several values for one input form a batch",
    )
    values.required = False
    parser.add_argument("--url", default="localhost:8000", help="the server's HTTP address (default: %(default)s)")
    parser.add_argument("--model-version", help="default: the latest")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print every value, as a JSON object of nested arrays")


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < 1e9:
        raise invalid(f"--timeout must be a positive number of seconds, not {arguments.timeout}")
    server = _Server(arguments.url, arguments.timeout)
    path = f"/v2/models/{quote(arguments.model, safe='', errors='surrogateescape')}"
    if arguments.model_version:
        path += f"/versions/{quote(arguments.model_version, safe='', errors='surrogateescape')}"

    outputs = server.infer(path, parse_inputs(arguments.values, server.input_specs(path)))
    if arguments.json:
        print(json.dumps({output.name: _printable(output).tolist() for output in outputs}))
    else:
        for output in outputs:
            print(f"{output.name}  {output.datatype} {format_shape(output.shape)}\n{_preview(_printable(output))}")
    return 0


class _Server:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
            self._connection = kind(parts.netloc, timeout=timeout_s)
        except (KeyError, ValueError, http.client.InvalidURL) as error:
            raise invalid(f"--url must look like localhost:8000 or https://example.com, not {url!r}") from error
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")

    def input_specs(self, model_path: str) -> list[TensorSpec]:
        document, _ = self._call("GET", model_path)
        try:
            return msgspec.convert(document, _Metadata).inputs
        except msgspec.ValidationError as error:
            raise self._not_a_server() from error

    def infer(self, model_path: str, inputs: list[Tensor]) -> list[Tensor]:
        """Tensors travel as bytes, since JSON cannot carry every data type."""
        headers, body = http_request(inputs)
        return http_outputs(*self._call("POST", f"{model_path}/infer", body, headers))

    def _call(
        self, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[dict[str, Any], bytes]:
        """The answer's JSON, and the bytes that follow it."""
        try:
            self._connection.request(method, self._prefix + path, body, headers or {})
            response = self._connection.getresponse()
            answer = response.read()
            json_bytes = int(response.getheader(HEADER_LENGTH, len(answer)))
            document = dict(json.loads(answer[:json_bytes]))
        except TimeoutError as error:
            raise unavailable(f"{self._url} did not answer in time; raise --timeout to wait longer") from error
        except OSError as error:
            raise unavailable(
                f"no answer from {self._url} ({error.strerror or error}); "
                "start a server with `trimaran serve`, or give its HTTP address with --url"
            ) from error
        except (http.client.HTTPException, TypeError, ValueError) as error:
            raise self._not_a_server() from error
        finally:
            self._connection.close()
        if response.status != http.client.OK:
            raise ServingError(Code.UNKNOWN, str(document.get("error", f"HTTP status {response.status}")))
        return document, answer[json_bytes:]

    def _not_a_server(self) -> ServingError:
        return invalid(f"{self._url} did not answer as an inference server does; --url needs its HTTP port, not gRPC")


def _printable(tensor: Tensor) -> Array:
    array = to_array(tensor)
    if tensor.datatype == "BYTES":
        return np.array([each.decode(errors="backslashreplace") for each in array.flat], object).reshape(array.shape)
    return array.astype(np.float32) if tensor.datatype == "BF16" else array


def _preview(array: Array) -> str:
    """Long rows are shortened. Strings are quoted, so that a model's text cannot steer the terminal."""
    long_rows = array.ndim > 0 and array.shape[-1] > _ROW_PREVIEW_VALUES
    threshold = 0 if long_rows else 1000
    return np.array2string(
        array,
        max_line_width=sys.maxsize,
        precision=4,
        suppress_small=True,
        threshold=threshold,
        edgeitems=4,
        separator=", ",
    )
