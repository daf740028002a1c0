"""Answers with the JSON of whichever fact the ASK input names, as the model sees it."""

import json
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        self.asked = []

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        question = pb_utils.get_input_tensor_by_name(request, "ASK").as_numpy().item().decode()
        self.asked.append(question)
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs() if tensor.name() != "ASK"}
        facts = {
            "parameters": json.loads(request.parameters()),
            "id": request.request_id(),
            "sequence": [request.correlation_id(), request.flags()],
            "outputs": sorted(request.requested_output_names()),
            "cancelled": request.is_cancelled(),
            "shapes": {name: array.shape for name, array in inputs.items()},
            "values": {name: array.tolist() for name, array in inputs.items()},
            "args": {key: value for key, value in self.args.items() if key not in ("model_config", "model_repository")},
            "config": json.loads(self.args["model_config"]),
            "files": (Path(self.args["model_repository"]) / self.args["model_version"] / "model.py").exists(),
            "first questions": self.asked[:3],
        }
        report = np.array([json.dumps(facts.get(question), sort_keys=True)], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("REPORT", report)])
