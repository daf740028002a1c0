import json
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils

TOP = 5


class TritonPythonModel:
    def initialize(self, args):
        labels = json.loads(Path(__file__).with_name("config.json").read_bytes())["id2label"]
        self.labels = np.array([labels[str(number)] for number in range(len(labels))], object)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        logits = pb_utils.get_input_tensor_by_name(request, "logits").as_numpy()
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = np.argsort(-logits, axis=1)[:, :TOP]
        probabilities = np.take_along_axis(odds, best, axis=1) / odds.sum(axis=1, keepdims=True)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("LABELS", self.labels[best]), pb_utils.Tensor("PROBABILITIES", probabilities)]
        )
