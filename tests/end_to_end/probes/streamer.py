"""A decoupled model: it reports once before the gate that TEXT names, and once after. Requests overlap."""

import asyncio
import json
import os

import numpy as np
from gates import Gate

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        [request] = requests
        sender = request.get_response_sender()
        gate = Gate(request.inputs()[0].as_numpy().item().decode())
        sender.send(report("before", gate))
        gate.arrive()
        while gate.is_closed and not sender.is_cancelled():
            await asyncio.sleep(0.01)
        if sender.is_cancelled():
            Gate(f"{gate.name}-cancelled").arrive()
        sender.send(report("after", gate), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def report(side, gate):
    text = json.dumps({"text": f"{side} {gate.name}", "pid": os.getpid()})
    return pb_utils.InferenceResponse([pb_utils.Tensor("REPORT", np.array([text], object))])
