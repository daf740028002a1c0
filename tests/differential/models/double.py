"""Y = 2 X, plus OFFSET if it is given. It refuses negative numbers, and raises on 13."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        if (x == 13).any():
            raise ValueError("unlucky number")
        if (x < 0).any():
            error = pb_utils.TritonError("negative number", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        offset = pb_utils.get_input_tensor_by_name(request, "OFFSET")
        y = 2 * x if offset is None else 2 * x + offset.as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])
