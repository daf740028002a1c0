import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        description = json.loads(Path(__file__).with_name("tokenizer.json").read_bytes())
        # The file cuts a sentence at 128 tokens, and pads a shorter one to 128, which wastes the encoder's time.
        # Pad only within a request. The server pads between requests: see embed_encoder/trimaran.yaml.
        description["padding"]["strategy"] = "BatchLongest"
        tokenizer = Tokenizer.from_str(json.dumps(description))
        # tokenizers 1 has to compile it. transformers, which serves language models, still needs tokenizers 0.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()
        try:
            sentences = [sentence.decode() for sentence in text.flat]
        except UnicodeDecodeError as problem:
            # An exception would fail the whole batch. An error response fails only this request.
            error = pb_utils.TritonError(f"TEXT must be UTF-8: {problem}", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)

        encodings = self.tokenizer.encode_batch(sentences)
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("input_ids", np.array([each.ids for each in encodings], np.int64)),
                pb_utils.Tensor("attention_mask", np.array([each.attention_mask for each in encodings], np.int64)),
                pb_utils.Tensor("token_type_ids", np.array([each.type_ids for each in encodings], np.int64)),
            ]
        )
