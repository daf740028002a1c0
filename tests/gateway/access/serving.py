"""Keys, models and clients for the tests of access."""

import json
import os
import shutil
import time

import grpc
import yaml
from tritonclient.grpc import service_pb2_grpc

from tests.gateway.watching import MODELS
from tests.support.server import TIMEOUT_S

BODY = {"inputs": [{"name": "X", "datatype": "INT32", "shape": [1], "data": [7]}]}

_TELL = """import json
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        parameters = json.loads(requests[0].parameters())
        if "crash" in parameters:
            open(__file__ + ".missing")
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError(json.dumps(parameters)))]
"""


def key(name):
    return f"{name}-0123456789abcdef"


def bearer(name):
    return {"authorization": f"Bearer {key(name)}"}


def replace_file(path, content):
    """As Kubernetes does it: a new file, long since written, takes the name."""
    new = path.with_name(f"{path.name}.new")
    new.write_bytes(content)
    os.utime(new, (time.time() - 10,) * 2)
    new.replace(path)


def write_keys(path, callers, **tenants):
    entries = [{"name": name, "key": key(name), **entry} for name, entry in callers.items()]
    replace_file(path, yaml.safe_dump({"keys": entries, "tenants": tenants}).encode())
    return f"--api-keys-file={path}"


def write_models(folder):
    """`echo`; `tell`, whose error lists its parameters; and `broken`, which cannot load."""
    for name, source in {"echo": None, "tell": _TELL, "broken": "open(__file__ + '.missing')"}.items():
        shutil.copytree(MODELS / "echo", folder / name)
        if source:
            (folder / name / "1" / "model.py").write_text(source)
    return [folder, "--model-control-mode=explicit", "--load-model=echo"]


def error_of(answer):
    return answer[0], json.loads(answer[1])["error"]


def call(address, method, request, headers=None, credentials=None):
    """The name of the status, and the response or the error's text. Each call has a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1)]
    with (
        grpc.secure_channel(address, credentials, options) if credentials else grpc.insecure_channel(address, options)
    ) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        try:
            response = getattr(stub, method)(request, metadata=list((headers or {}).items()), timeout=TIMEOUT_S)
            return "OK", list(response) if method == "ModelStreamInfer" else response
        except grpc.RpcError as error:
            return error.code().name, error.details()
