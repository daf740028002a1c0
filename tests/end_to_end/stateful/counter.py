"""Counts up to X, one number in each iteration. With it goes how many requests it is serving, and how many it knows.

With an X of 0 it never ends, and takes no notice of cancellation.
"""

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.counts = {}

    def execute(self, requests):
        live = [request for request in requests if pb_utils.get_input_tensor_by_name(request, "READY").as_numpy()]
        for request in live:
            if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.counts[request.correlation_id()] = 0
        for request in live:
            self.iterate(request, len(live))

    def iterate(self, request, batch_size):
        sequence = request.correlation_id()
        self.counts[sequence] += 1
        report = np.array([[self.counts[sequence], batch_size, len(self.counts)]], np.int32)
        response = pb_utils.InferenceResponse([pb_utils.Tensor("SUM", report)])
        x = request.inputs()[0].as_numpy().item()
        if self.counts[sequence] == x or (x and request.is_cancelled()):
            del self.counts[sequence]
            request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        else:
            request.get_response_sender().send(response)
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
