"""Sums X over each sequence, in a state that the server keeps."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        x, before = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("X", "BEFORE"))
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, x + before) for name in ("SUM", "AFTER")])
