import time

import triton_python_backend_utils as pb_utils

FIXED_S = 0.008
ROW_S = 0.00025


class TritonPythonModel:
    def execute(self, requests):
        started = time.monotonic()
        arrays = [pb_utils.get_input_tensor_by_name(request, "X").as_numpy() for request in requests]
        responses = [pb_utils.InferenceResponse([pb_utils.Tensor("Y", 2 * x)]) for x in arrays]
        time.sleep(max(0, started + FIXED_S + ROW_S * sum(map(len, arrays)) - time.monotonic()))
        return responses
