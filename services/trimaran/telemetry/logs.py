"""One log for every process."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from trimaran.model.options import LogOptions
from trimaran.telemetry.log_formats import JsonFormatter, TextFormatter
from trimaran.telemetry.output import LogFile


class Logs:
    """Sends this process's `logging` records to the server's log, and follows changes to the log settings.

    A record that concerns a model says so with `extra={"model": name}`. In a worker all do, and `version` is given.
    """

    def __init__(self, source: str, options: LogOptions, version: int | None = None) -> None:
        self.settings = self._startup = options
        self._source = source
        self._version = version
        self._handler = LogFile(options.log_file) if options.log_file else logging.StreamHandler(sys.stderr)
        self._handler.addFilter(self._is_wanted)
        logging.basicConfig(level=logging.INFO, handlers=[self._handler], force=True)
        logging.captureWarnings(True)
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_client_leaving)
        self.apply({})

    def apply(self, changes: Mapping[str, Any]) -> None:
        """`changes` is everything that differs from the start-up settings."""
        self.settings = replace(self._startup, **changes)
        self._handler.setFormatter(self._formatter(self.settings.log_format))
        logging.getLogger("trimaran").setLevel(logging.DEBUG if self.settings.log_verbose_level else logging.INFO)

    def write(self, logger: str, message: str, access: dict[str, Any] | None = None) -> None:
        """Write information whatever the settings are, and whatever a model has done to `logging`."""
        record = logging.LogRecord(logger, logging.INFO, "", 0, message, None, None)
        if access:
            record.trimaran_access = access
        self._handler.acquire()
        try:
            self._handler.emit(record)
        finally:
            self._handler.release()

    def _formatter(self, log_format: str) -> logging.Formatter:
        if log_format != "json":
            return TextFormatter(self._source, log_format == "ISO8601")
        if self._version is None:
            return JsonFormatter(self._source, {})
        return JsonFormatter("worker", {"model": self._source, "model_version": self._version})

    def _is_wanted(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            return self.settings.log_error
        if record.levelno >= logging.WARNING:
            return self.settings.log_warning
        return self.settings.log_info or record.levelno < logging.INFO


def _is_not_a_client_leaving(record: logging.LogRecord) -> bool:
    """grpcio may log a traceback for a call that is closed just before its status is sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
