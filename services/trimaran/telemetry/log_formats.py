"""How a record is written. In either form, nothing in a message or an id can pass for a record of its own."""

import json
import logging
import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a worker imports numpy only once it has set its thread budget
    from trimaran.model.request import Request

# The batch that this thread or task works on.
serving: "ContextVar[Sequence[Request]]" = ContextVar("serving", default=())

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_PLAIN_WORD = re.compile(r"[\w./:@+-]+", re.ASCII)
_MAX_ID_CHARS = 256
_MAX_IDS = 16


class TextFormatter(logging.Formatter):
    """Triton's line layouts. Further lines are indented."""

    def __init__(self, source: str, iso8601: bool) -> None:
        super().__init__()
        self._source = source
        self._iso8601 = iso8601

    def format(self, record: logging.LogRecord) -> str:
        level = _level(record)[0].upper() if record.levelno >= logging.WARNING else "I"
        moment = time.gmtime(record.created)
        if self._iso8601:
            prefix = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', moment)} {level}"
        else:
            prefix = f"{level}{time.strftime('%m%d %H:%M:%S', moment)}.{_microseconds(record)}"
        head = f"{prefix} {record.process} {_source_of(record, self._source)}{_as_pairs(_request_fields())}"
        return _escape(f"{head}] {super().format(record)}{_as_pairs(_access_fields(record))}").replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    """One object on one line."""

    def __init__(self, source: str, fields: dict[str, Any]) -> None:
        super().__init__()
        self._source = source
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{_microseconds(record)}Z",
            "level": _level(record),
            "source": _source_of(record, self._source),
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if isinstance(model := getattr(record, "model", None), str):
            entry["model"] = model
        entry |= self._fields | _request_fields() | _access_fields(record)
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            entry["stack"] = record.stack_info
        return _as_json(entry)


def _source_of(record: logging.LogRecord, source: str) -> str:
    """A gateway's process may hold the scheduler too."""
    return "scheduler" if str(record.name).startswith("trimaran.scheduler.") else source


def _escape(text: str) -> str:
    """Spell out the control characters that could drive a terminal. Newlines and tabs stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _level(record: logging.LogRecord) -> str:
    if record.levelno >= logging.WARNING:
        return "error" if record.levelno >= logging.ERROR else "warning"
    return "info" if record.levelno >= logging.INFO else "verbose"


def _microseconds(record: logging.LogRecord) -> str:
    return f"{int(record.created % 1 * 1e6):06d}"


def _request_fields() -> dict[str, Any]:
    """In a batch of several nobody knows which request a line is about, so it lists them."""
    batch = serving.get()
    found = {
        "request_id": [request.id[:_MAX_ID_CHARS] for request in batch if request.id],
        "trace_id": [request.trace.trace_id for request in batch if request.trace and request.trace.is_shared],
    }
    if len(batch) == 1:
        return {name: ids[0] for name, ids in found.items() if ids}
    return {f"{name}s": ids[:_MAX_IDS] for name, ids in found.items() if ids}


def _access_fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "trimaran_access", {})


def _as_pairs(fields: dict[str, Any]) -> str:
    """A value that is more than a plain word is written as JSON."""
    return "".join(
        f" {name}={value if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) else _as_json(value)}"
        for name, value in fields.items()
    )


def _as_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
