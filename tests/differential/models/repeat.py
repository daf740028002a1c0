"""Decoupled: one response for each element of X. A negative element ends the request with an error."""

import json

import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            self.respond(request, request.get_response_sender())

    def respond(self, request, sender):
        elements = request.inputs()[0].as_numpy().reshape(-1, 1)
        flag_last = json.loads(request.parameters()).get("flag_last")
        for count, element in enumerate(elements, 1):
            if element[0] < 0:
                error = pb_utils.TritonError("negative element", pb_utils.TritonError.INVALID_ARG)
                return sender.send(pb_utils.InferenceResponse(error=error), flags=FINAL)
            response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", element)])
            if flag_last and count == len(elements):
                return sender.send(response, flags=FINAL)
            sender.send(response)
        return sender.send(flags=FINAL)
