import os
import socket
import time
import uuid

import numpy as np

import triton_python_backend_utils as pb_utils

SLEEP_S = 0.2  # long enough that a busy machine hardly changes the throughput


class TritonPythonModel:
    """Takes a fixed time, and says which instance answered, as POD/ID."""

    def initialize(self, args):
        if "BROKEN" in os.environ:
            raise ImportError("this pod lacks a package")
        self.instance = np.array([f"{socket.gethostname()}/{uuid.uuid4()}"], object)

    def execute(self, requests):
        time.sleep(SLEEP_S)
        number = pb_utils.get_input_tensor_by_name(requests[0], "NUMBER").as_numpy()
        outputs = [pb_utils.Tensor("NUMBER_AGAIN", number), pb_utils.Tensor("INSTANCE", self.instance)]
        return [pb_utils.InferenceResponse(outputs)]
