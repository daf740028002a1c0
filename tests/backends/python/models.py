"""What the tests' models share."""

import json

import pytest

from trimaran.testing import ModelError

X_TO_Y = 'input {name: "X" data_type: TYPE_INT32 dims: [-1]} output {name: "Y" data_type: TYPE_INT32 dims: [-1]}'
DECOUPLED = "model_transaction_policy {decoupled: true}"
BATCHED = "max_batch_size: 4"
ITERATIVE = "sequence_batching {iterative_sequence: true}"
CODES = ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"]
ONE = {"X": [1]}

HEADER = """\
import asyncio, json, sys, threading
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
RESCHEDULE = pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

def x(request):
    return pb.get_input_tensor_by_name(request, "X").as_numpy()

def y(values):
    return pb.InferenceResponse([pb.Tensor("Y", np.array(values, np.int32, ndmin=1))])

def tell(fact):
    return pb.InferenceResponse(parameters={"fact": json.dumps(fact)})

def call(request, name="other", **options):
    return pb.InferenceRequest(model_name=name, inputs=request.inputs(), requested_output_names=["Y"], **options)

class TritonPythonModel:
"""


def returning(expression):
    """The body of a model that answers each `request` with the expression."""
    return f"def execute(self, requests):\n    return [{expression} for request in requests]\n"


def told(outputs):
    """What the model passed to `tell`."""
    return json.loads(outputs.parameters["fact"])


def ys(responses):
    return [response["Y"].tolist() for response in responses]


def refusal(action, *arguments, **options):
    with pytest.raises(ModelError) as caught:
        action(*arguments, **options)
    return caught.value
