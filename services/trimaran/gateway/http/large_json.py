"""Parses a large JSON text in slices. One call of a parser would hold the GIL, and so the event loop, for seconds.

Only the nesting is followed here. Libraries read each string, and each run of numbers.
"""

import json
import re
from typing import Any

import msgspec

_SLICE_CHARACTERS = 128 * 1024
_SPACE = re.compile(r"[ \t\r\n]*")
_NUMBERS = re.compile(r'[^\[\]{}"]*')  # or true, false and null
_scalar = json.JSONDecoder(strict=False).raw_decode


def parse_in_slices(text: str) -> Any:
    """As `json.loads` with `strict=False`. Raises ValueError or RecursionError."""
    value, position = _value(text, _skip(text, 0))
    if (position := _skip(text, position)) != len(text):
        raise json.JSONDecodeError("Extra data", text, position)
    return value


def _value(text: str, position: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    opening = text[position : position + 1]
    if opening not in ("[", "{"):
        return _scalar(text, position)
    container: Any = [] if opening == "[" else {}
    closing, read_on = ("]", _elements) if opening == "[" else ("}", _member)
    position = _skip(text, position + 1)
    if text.startswith(closing, position):
        return container, position + 1
    while True:
        position = _skip(text, read_on(text, position, container))
        if text.startswith(closing, position):
            return container, position + 1
        position = _past(",", text, position)


def _elements(text: str, position: int, elements: list[Any]) -> int:
    """Reads one or more."""
    end = _NUMBERS.match(text, position, position + _SLICE_CHARACTERS).end()  # type: ignore[union-attr]
    if not text.startswith("]", end):
        end = text.rfind(",", position, end)
    if end <= position:
        value, end = _value(text, position)
        elements.append(value)
        return end
    run = f"[{text[position:end]}]"
    try:
        elements += msgspec.json.decode(run)
    except (msgspec.MsgspecError, ValueError):  # it refuses NaN
        try:
            elements += json.loads(run)
        except json.JSONDecodeError as error:
            raise json.JSONDecodeError(error.msg, text, position + error.pos - 1) from None
    return end


def _member(text: str, position: int, members: dict[str, Any]) -> int:
    if not text.startswith('"', position):
        raise json.JSONDecodeError("Expecting property name enclosed in double quotes", text, position)
    name, position = _scalar(text, position)
    members[name], position = _value(text, _past(":", text, _skip(text, position)))
    return position


def _past(delimiter: str, text: str, position: int) -> int:
    if not text.startswith(delimiter, position):
        raise json.JSONDecodeError(f"Expecting '{delimiter}' delimiter", text, position)
    return _skip(text, position + 1)


def _skip(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]
