"""One log format for every process."""

import logging
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from trimaran.model.options import LogOptions

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Triton's line layouts. Further lines are indented, so that users' text cannot pass for a record."""

    def __init__(self, source: str, iso8601: bool) -> None:
        super().__init__()
        self._source = source
        self._iso8601 = iso8601

    def format(self, record: logging.LogRecord) -> str:
        level = "E" if record.levelno >= logging.ERROR else "W" if record.levelno >= logging.WARNING else "I"
        moment = time.gmtime(record.created)
        if self._iso8601:
            prefix = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', moment)} {level}"
        else:
            prefix = f"{level}{time.strftime('%m%d %H:%M:%S', moment)}.{int(record.created % 1 * 1e6):06d}"
        return escape(f"{prefix} {record.process} {self._source}] {super().format(record)}").replace("\n", "\n    ")


class Logs:
    """Sends this process's `logging` records to the server's log, and follows changes to the log settings."""

    def __init__(self, source: str, options: LogOptions) -> None:
        self.settings = self._startup = options
        self._source = source
        self._handler = (
            logging.FileHandler(options.log_file, encoding="utf-8", errors="backslashreplace")
            if options.log_file
            else logging.StreamHandler(sys.stderr)
        )
        self._handler.addFilter(self._is_wanted)
        logging.basicConfig(level=logging.INFO, handlers=[self._handler], force=True)
        logging.captureWarnings(True)
        self.apply({})

    def apply(self, changes: Mapping[str, Any]) -> None:
        """`changes` is everything that differs from the start-up settings."""
        self.settings = replace(self._startup, **changes)
        self._handler.setFormatter(_Formatter(self._source, self.settings.log_format == "ISO8601"))
        logging.getLogger("trimaran").setLevel(logging.DEBUG if self.settings.log_verbose_level else logging.INFO)

    def _is_wanted(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            return self.settings.log_error
        if record.levelno >= logging.WARNING:
            return self.settings.log_warning
        return self.settings.log_info or record.levelno < logging.INFO


def escape(text: str) -> str:
    """Spell out the control characters that could drive a terminal. Newlines and tabs stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
