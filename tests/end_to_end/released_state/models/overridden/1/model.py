import json

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        offset = json.loads(args["model_config"]).get("parameters", {}).get("offset", {}).get("string_value", 0)
        self.answer = np.array([int(args["model_version"]) + int(offset)], np.int32)

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.answer)]) for _ in requests]
