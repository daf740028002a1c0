import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Doubles. A negative value fails its whole batch, and batches take unequal times, so answers overtake."""

    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(request, "X").as_numpy() for request in requests]
        if any((x < 0).any() for x in arrays):
            raise ValueError("a negative value")
        time.sleep(0.002 + 0.004 * (int(arrays[0][0, 0]) % 3))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", 2 * x)]) for x in arrays]
