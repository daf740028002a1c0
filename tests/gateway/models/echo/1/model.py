import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        if error := json.loads(requests[0].parameters()).get("error"):
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(error))]
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
