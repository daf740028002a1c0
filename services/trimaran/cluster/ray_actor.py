"""The shell that a worker runs in under Ray."""

import importlib
import os
import signal
import sys
import traceback
from typing import NoReturn


class WorkerActor:
    def run(self, entry: str, spec_json: str, output_fifo: str) -> NoReturn:
        """Make this process as much like a plain one as can be, and give it to the worker."""
        output_fd = os.open(output_fifo, os.O_WRONLY)
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        os.close(output_fd)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would raise inside the model's code
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        if not os.environ.get("OMP_NUM_THREADS"):
            os.environ.pop("OMP_NUM_THREADS", None)

        try:
            importlib.import_module(f"{entry}.main").run(spec_json)
        except SystemExit as request:
            _exit(request.code)
        except BaseException:
            traceback.print_exc()
            _exit(1)
        _exit(0)


def _exit(status: str | int | None) -> NoReturn:
    """Like the interpreter's exit, without returning to Ray, which would keep the process or change its status."""
    try:
        if isinstance(status, str):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1 if isinstance(status, str) else status or 0)
