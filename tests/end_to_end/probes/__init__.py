"""Models that tests can hold, break and question. Each takes one string, TEXT, and gives one of JSON, REPORT."""

import json
import queue
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpcclient

from tests.end_to_end.probes.gates import Gate
from tests.support.server import TIMEOUT_S, Server

LAUNCHERS = ("process", "ray")
EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")
DECOUPLED = "model_transaction_policy { decoupled: true }"

_HERE = Path(__file__).parent
_TENSORS = """
input { name: "TEXT" data_type: TYPE_STRING dims: 1 }
output { name: "REPORT" data_type: TYPE_STRING dims: 1 }
"""


class Probes:
    """A model repository, and the gates of its models."""

    def __init__(self, folder):
        self.repository, self._gates = folder / "models", folder / "gates"
        self.repository.mkdir()
        self._gates.mkdir()
        self.env = {"PROBE_GATES": str(self._gates)}

    def add(self, name, config="", *, source="probe", model_class="TritonPythonModel", instances=1):
        version = self.repository / name / "1"
        version.mkdir(parents=True, exist_ok=True)
        for module in (source, "gates"):
            shutil.copy(_HERE / f"{module}.py", version)
        (version / "model.py").write_text(f"from {source} import {model_class} as TritonPythonModel\n")
        group = f"instance_group {{ count: {instances} kind: KIND_CPU }}"
        (version.parent / "config.pbtxt").write_text(f'backend: "python" {_TENSORS} {group} {config}')
        return self

    def add_ensemble(self, name, step):
        maps = 'input_map { key: "TEXT" value: "TEXT" } output_map { key: "REPORT" value: "REPORT" }'
        steps = f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1 {maps} }} }}'
        (self.repository / name).mkdir()
        (self.repository / name / "config.pbtxt").write_text(f'platform: "ensemble" {_TENSORS} {steps}')
        return self

    def gate(self, name):
        return Gate(name, self._gates)

    def server(self, *flags, launcher="process"):
        """In a process group of its own, as a shell would start it."""
        return Server(self.repository, f"--launcher={launcher}", *flags, env=self.env, process_group=0)


def post(server, model, text="hello"):
    """Over HTTP. Returns the status, and the report or the error's message."""
    tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [1], "data": [text]}
    status, body = server.http(f"/v2/models/{model}/infer", {"inputs": [tensor]})
    answer = json.loads(body)
    return status, json.loads(answer["outputs"][0]["data"][0]) if status == 200 else answer["error"]


def ask(server, model, text="hello"):
    status, report = post(server, model, text)
    assert status == 200, report
    return report


def grpc_inputs(text):
    return [grpcclient.InferInput("TEXT", [1], "BYTES").set_data_from_numpy(np.array([text], object))]


def ask_grpc(server, model, text="hello"):
    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        return json.loads(client.infer(model, grpc_inputs(text), client_timeout=TIMEOUT_S).as_numpy("REPORT").item())


@contextmanager
def stream(server, model, *texts):
    """Sends the texts on one gRPC stream, and yields a function that waits for the next report."""
    arrivals = queue.Queue()

    def next_report():
        result, error = arrivals.get(timeout=TIMEOUT_S)
        if error:
            raise error
        return json.loads(result.as_numpy("REPORT").item())

    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        try:
            for text in texts:
                client.async_stream_infer(model, grpc_inputs(text))
            yield next_report
        finally:
            client.stop_stream(cancel_requests=True)
