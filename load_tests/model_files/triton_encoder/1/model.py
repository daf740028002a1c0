import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime

import triton_python_backend_utils as pb_utils

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class TritonPythonModel:
    def initialize(self, args):
        instances = json.loads(args["model_config"])["instance_group"][0]["count"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(1, int(os.environ["USABLE_CPUS"]) // instances)
        # A thread that spins between runs takes its core from the other steps.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"), options)

    def execute(self, requests):
        """One run for each length. On a CPU, that is faster than padding to the longest."""
        by_length = defaultdict(dict)
        for position, request in enumerate(requests):
            arrays = [pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in INPUTS]
            by_length[arrays[0].shape[1]][position] = arrays

        responses = [None] * len(requests)
        for group in by_length.values():
            feed = dict(zip(INPUTS, map(np.concatenate, zip(*group.values(), strict=True)), strict=True))
            (vectors,) = self.session.run(None, feed)
            for position, arrays in group.items():
                own, vectors = np.split(vectors, [len(arrays[0])])
                responses[position] = pb_utils.InferenceResponse([pb_utils.Tensor("last_hidden_state", own)])
        return responses
