import inspect

import numpy as np

from tests.backends.contract.standard import WEIGHT

_MODEL = """
import numpy as np
import triton_python_backend_utils as pb_utils

WEIGHT = {weight}
{standard}

def respond(request, rows):
    inputs = {{tensor.name(): tensor.as_numpy() for tensor in request.inputs()}}
    return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in standard(inputs, rows).items()])


class TritonPythonModel:
    def execute(self, requests):
        rows = sum(request.inputs()[0].shape()[0] for request in requests)
        return [respond(request, rows) for request in requests]
"""


def standard(inputs, rows):
    return {
        "MIX": np.tanh(inputs["A"] * np.float32(WEIGHT) + inputs["B"]),
        "ROWS": np.full((len(inputs["A"]), 1), rows, np.int32),
        **{name.replace("IN_", "OUT_"): array[:, ::-1] for name, array in inputs.items() if name.startswith("IN_")},
    }


def python(form, folder):
    (folder / "model.py").write_text(_MODEL.format(weight=WEIGHT, standard=inspect.getsource(standard)))
    return lambda inputs: standard(inputs, len(inputs["A"]))
