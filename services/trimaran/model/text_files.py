"""Turns the bytes of a file that a user wrote into text."""

import json
import re
from os import PathLike

from trimaran.model.errors import ServingError, invalid


def decode(data: bytes, file: str | PathLike[str]) -> str:
    """Takes UTF-8, UTF-16 or UTF-32. A byte that is not UTF-8 becomes a lone surrogate, harmless in a comment."""
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise undecodable(file, error) from None


def undecodable(file: str | PathLike[str], error: UnicodeDecodeError) -> ServingError:
    return invalid(f"{file}: this is damaged {error.encoding.upper()} ({error.reason}); save the file as UTF-8")


def has_undecoded_bytes(text: str) -> bool:
    return bool(re.search("[\udc80-\udcff]", text))
