"""What a model prints becomes records of the server's log."""

import io
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from trimaran.telemetry.logs import Logs

_MAX_LINE_BYTES = 64 * 1024


class _Thread(threading.local):
    unfinished = b""
    is_logging = False


class _Lines(io.BufferedIOBase):
    """A record ends where a write ends a line, so the lines of one printed text stay together."""

    def __init__(self, logs: Logs, name: str, descriptor: int) -> None:
        self.name = f"<{name}>"
        self._logs = logs
        self._logger = name
        self._descriptor = descriptor
        self._thread = _Thread()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        thread, piece = self._thread, bytes(data)
        if thread.is_logging:  # `logging` reports that it cannot write the log
            with suppress(OSError):
                os.write(self._descriptor, piece)
            return len(piece)
        thread.unfinished += piece
        if piece.endswith(b"\n") or len(thread.unfinished) >= _MAX_LINE_BYTES:
            self.flush()
        return len(piece)

    def flush(self) -> None:
        thread = self._thread
        text, thread.unfinished = thread.unfinished.rstrip(b"\r\n"), b""
        if text:
            thread.is_logging = True
            try:
                self._logs.write(self._logger, text.decode(errors="backslashreplace"))
            finally:
                thread.is_logging = False

    def close(self) -> None:
        """It stays open, since a model that wraps it anew drops the wrapper that would close it."""
        self.flush()


def log_prints(logs: Logs) -> None:
    """Native code and child processes still write straight to the descriptors."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Lines(logs, name, descriptor), "utf-8", "backslashreplace", write_through=True)
        for name, descriptor in (("stdout", 1), ("stderr", 2))
    )
