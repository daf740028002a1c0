import triton_python_backend_utils as pb_utils

TOKENS = 32


class TritonPythonModel:
    def execute(self, requests):
        """As a language model does, each step gives every request of the batch one token."""
        streams = [
            (request.get_response_sender(), pb_utils.get_input_tensor_by_name(request, "FIRST").as_numpy())
            for request in requests
        ]
        for step in range(TOKENS):
            flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if step == TOKENS - 1 else 0
            for sender, first in streams:
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("TOKEN", first + step)]), flags)
