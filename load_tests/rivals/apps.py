"""What the rivals' applications share. It imports only what all their environments have."""

import argparse
from pathlib import Path

import msgspec
import numpy as np

HOST = "127.0.0.1"
INFER_PATH = "/v2/models/add_sub/infer"
REPLICA_PORTS_FILE = "replica_ports.json"


class _Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[float]


class _Request(msgspec.Struct):
    inputs: list[_Tensor]


_REQUESTS = msgspec.json.Decoder(_Request)


def add_sub(document: bytes) -> bytes:
    """The example model's arithmetic between KServe's JSON documents, with the fastest JSON library that Python has."""
    inputs = {
        each.name: np.array(each.data, np.float32).reshape(each.shape) for each in _REQUESTS.decode(document).inputs
    }
    a, b = inputs["INPUT0"], inputs["INPUT1"]
    outputs = [
        _Tensor(name, "FP32", list(array.shape), array.ravel().tolist())
        for name, array in (("OUTPUT0", a + b), ("OUTPUT1", a - b))
    ]
    return msgspec.json.encode({"model_name": "add_sub", "model_version": "1", "outputs": outputs})


def parse_arguments() -> argparse.Namespace:
    """Those that `load_tests.servers.serving` gives every server, and a set-up."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-repository", dest="folder", type=Path, required=True)
    for flag in ("--http-port", "--grpc-port", "--metrics-port", "--workers", "--batch-size"):
        parser.add_argument(flag, type=int, required=True)
    return parser.parse_args()
