import time

import numpy as np

import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    """Sends COUNT tokens, 5 ms apart."""

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            count = pb_utils.get_input_tensor_by_name(request, "COUNT").as_numpy()[0]
            if count < 0:
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("a negative count")), FINAL)
                continue
            for token in range(count):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("TOKEN", np.array([token], np.int32))]))
                time.sleep(0.005)
            sender.send(flags=FINAL)
