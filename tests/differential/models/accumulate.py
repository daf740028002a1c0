"""Sums X over each sequence. SEEN lists the control inputs of every row in the batch, as in "7:start | idle"."""

import json
import time
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


def value(request, name):
    item = pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()
    return item.decode() if isinstance(item, bytes) else item


def sequence_id(request):
    has_control = pb_utils.get_input_tensor_by_name(request, "ID") is not None
    return value(request, "ID") if has_control else request.correlation_id()


def controls(request):
    if not value(request, "READY"):
        return "idle"
    return ":".join([str(sequence_id(request)), *(name.lower() for name in ("START", "END") if value(request, name))])


class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        seen = np.array([[" | ".join(map(controls, requests))]], object)
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("SUM", self.add(request)), pb_utils.Tensor("SEEN", seen)])
            for request in requests
        ]

    def add(self, request):
        if not value(request, "READY"):
            return np.zeros((1, 1), np.int32)
        if gate := json.loads(request.parameters()).get("gate"):
            Path(gate + ".reached").touch()
            while not Path(gate + ".open").exists():
                time.sleep(0.005)
        sequence = sequence_id(request)
        self.sums[sequence] = value(request, "X") + (0 if value(request, "START") else self.sums[sequence])
        return np.array([[self.sums[sequence]]], np.int32)
