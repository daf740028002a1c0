import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        vectors = pb_utils.get_input_tensor_by_name(request, "last_hidden_state").as_numpy()  # [batch, tokens, 384]
        mask = pb_utils.get_input_tensor_by_name(request, "attention_mask").as_numpy()  # [batch, tokens], 0 on padding

        # At unit length, the sum of the real tokens' vectors is the same as their mean.
        total = np.einsum("btd,bt->bd", vectors, mask.astype(np.float32))
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("EMBEDDING", embedding)])
