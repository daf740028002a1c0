import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        """Each request of a batch belongs to a different sequence, and brings that sequence's state."""
        return [self.answer(request) for request in requests]

    def answer(self, request):
        value = pb_utils.get_input_tensor_by_name(request, "VALUE").as_numpy().item()
        total, count = pb_utils.get_input_tensor_by_name(request, "TOTALS").as_numpy()[0] + (value, 1)
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("MEAN", np.array([[total / count]], np.float32)),
                pb_utils.Tensor("NEW_TOTALS", np.array([[total, count]], np.float64)),
            ]
        )
