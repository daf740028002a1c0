"""A client's side of the binary tensor extension."""

import json
from typing import Any

from trimaran.model.request import Parameter
from trimaran.model.tensor import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"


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


def http_outputs(document: dict[str, Any], data: bytes) -> list[Tensor]:
    """From an answer's JSON, and the bytes that follow it."""
    outputs = []
    end = 0
    for output in document.get("outputs", []):
        start, end = end, end + output.get("parameters", {}).get("binary_data_size", 0)
        outputs.append(Tensor(output["name"], output["datatype"], tuple(output["shape"]), data[start:end]))
    return outputs
