
import os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x, y = int(pb_utils.get_input_tensor_by_name(request, "X").as_numpy()[0]), 2
        pass
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([y], np.int32))])
