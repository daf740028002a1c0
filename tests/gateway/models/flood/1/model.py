"""Given [count, width], streams that many numbered responses as fast as it may, and keeps a tally file."""

import json
import threading
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.flood, args=(request,), daemon=True).start()

    def flood(self, request):
        count, width = request.inputs()[0].as_numpy()
        sender, tally = request.get_response_sender(), Path(json.loads(request.parameters())["tally"])
        with tally.open("ab", buffering=0) as marks:
            for number in range(count):
                if sender.is_cancelled():
                    tally.with_suffix(".cancelled").touch()
                    break
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("X", np.full(width, number, np.int32))]))
                marks.write(b".")
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
