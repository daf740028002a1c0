"""A worker that tells a test about its process, then does as it is told."""

import json
import os
import signal
import socket
import sys
import threading


def run(spec_json):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(json.loads(spec_json)["socket"])
        facts = {
            "pid": os.getpid(),
            "spec_json": spec_json,
            "on_main_thread": threading.current_thread() is threading.main_thread(),
            "default_sigterm": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
            "numpy_imported": "numpy" in sys.modules,
            "niceness": os.nice(0),
            "cwd": os.getcwd(),  # noqa: PTH109
            "path": sys.path,
            "environment": dict(os.environ),
        }
        link.sendall(json.dumps(facts).encode() + b"\n")
        for statement in link.makefile():
            exec(statement)
