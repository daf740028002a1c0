"""Sums X over each sequence: in implicit state if the config has one, and in its own memory otherwise."""

import os

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if inputs["X"].item() < 0:
            os._exit(1)
        earlier = inputs.get("IN", 0 if inputs["START"] else self.sums.get(request.correlation_id(), 0))
        total = self.sums[request.correlation_id()] = earlier + inputs["X"]
        outputs = {"SUM": total, "OUT": total, "PID": np.array([[os.getpid()]], np.int32)}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
