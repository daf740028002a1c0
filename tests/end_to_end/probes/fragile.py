"""Reports TEXT and its batch, unless TEXT says how to go wrong. Any other TEXT names a gate to go through."""

import ctypes
import json
import os
import resource

import numpy as np
from gates import Gate

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        texts = [request.inputs()[0].as_numpy().item().decode() for request in requests]
        for text in texts:
            print(f"running {text}")
            if text == "segfault":
                ctypes.string_at(0)
            elif text == "raise":
                raise ValueError("as you asked")
            elif text == "hold the GIL":
                ctypes.PyDLL(None).sleep(600)
            elif text == "use up memory":
                resource.setrlimit(resource.RLIMIT_AS, (2**40, resource.RLIM_INFINITY))
                bytearray(2**41)
            Gate(text).go_through()
        reports = [json.dumps({"text": text, "batch": texts, "pid": os.getpid()}) for text in texts]
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("REPORT", np.array([report], object).reshape(shape))])
            for report, shape in zip(reports, (request.inputs()[0].shape() for request in requests), strict=True)
        ]
