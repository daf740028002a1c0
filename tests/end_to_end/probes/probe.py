"""Does what TEXT says, and reports who did it. Any other TEXT names a gate to go through."""

import ctypes
import json
import os
import subprocess
import sys

import numpy as np
from gates import Gate

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.report = {name: parameter["string_value"] for name, parameter in parameters.items()}
        self.report |= {"pid": os.getpid(), "instance": args["model_instance_name"]}
        family = pb_utils.MetricFamily("probe_requests", "Requests executed", pb_utils.MetricFamily.COUNTER)
        self.requests = family.Metric({"model": self.name})
        Gate(f"initialize-{self.name}").go_through()

    def execute(self, requests):
        self.requests.increment(len(requests))
        return [self.answer(request) for request in requests]

    def answer(self, request):
        text = request.inputs()[0].as_numpy().item().decode()
        report = self.report | {"text": text}
        match text.split(maxsplit=1):
            case ["fail", code]:
                error = pb_utils.TritonError("as you asked", getattr(pb_utils.TritonError, code))
                return pb_utils.InferenceResponse(error=error)
            case ["say", words]:
                print(f"print: {words}")
                print(f"stderr: {words}", file=sys.stderr)
                for level in ("info", "warn", "error", "verbose"):
                    getattr(pb_utils.Logger, f"log_{level}")(f"{level}: {words}")
            case ["segfault"]:
                ctypes.string_at(0)
            case ["daemonize"]:
                shell = ["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"]
                report["daemon"] = int(subprocess.check_output(shell, start_new_session=True))
            case _ if not Gate(text).go_through(gives_up=request.is_cancelled):
                Gate(f"{text}-cancelled").arrive()
        return pb_utils.InferenceResponse([pb_utils.Tensor("REPORT", np.array([json.dumps(report)], object))])

    def is_ready(self):
        return not Gate(f"ready-{self.name}").is_closed

    def finalize(self):
        Gate(f"finalize-{self.name}").go_through()
