"""Answers with the batches it has run, as in "0 | 1 2": the first value of each request.

The record starts again at a request whose first value is 0. A `gate` parameter holds the whole batch.
"""

import json
import time
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


def wait_at(gate):
    Path(gate + ".reached").touch()
    while not Path(gate + ".open").exists():
        time.sleep(0.005)


class TritonPythonModel:
    def initialize(self, args):
        self.record = []

    def execute(self, requests):
        labels = [pb_utils.get_input_tensor_by_name(request, "X").as_numpy().flat[0] for request in requests]
        if 0 in labels:
            self.record.clear()
        self.record.append(" ".join(map(str, labels)))
        for request in requests:
            if gate := json.loads(request.parameters()).get("gate"):
                wait_at(gate)
        record = np.array([[" | ".join(self.record)]], object)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("RAN", record)]) for _ in requests]
