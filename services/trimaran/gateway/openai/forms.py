"""What every OpenAI route shares: its errors, and the way that options are refused."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from trimaran.gateway.http.json_codec import encode
from trimaran.model.errors import invalid
from trimaran.model.language import TOO_LONG

T = TypeVar("T")

INVALID_URL = "Invalid URL"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_NAMED_PARAMETER = re.compile(r"parameter:? '(\w+)'")
# These are for OpenAI's own records, or mean nothing without an option that is refused. None changes an answer.
_IGNORED = frozenset(
    ("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls")
)


def openai_error(status: int, message: str) -> bytes:
    named = _NAMED_PARAMETER.search(message)
    code = None if message.startswith(INVALID_URL) else _CODES.get(status)
    error = {
        "message": message,
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": named and named[1],
        "code": "context_length_exceeded" if TOO_LONG in message else code,
    }
    return encode({"error": error})


def take(options: dict[str, Any], name: str, form: type[T], default: T | None = None) -> T:
    """Removes an option and checks its type. With no default it is required."""
    value = options.pop(name, None)
    if value is None:
        if default is None:
            raise invalid(f"Missing required parameter: '{name}'")
        return default
    try:
        return msgspec.convert(value, form)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid(f"Invalid parameter '{name}': {str(error).replace('`$', f'`{name}')}") from None


def refuse_the_rest(options: Mapping[str, Any], harmless: Mapping[str, tuple[object, ...]]) -> None:
    """`harmless` has the values with which an unsupported option asks for nothing."""
    for name, value in options.items():
        if value is not None and name not in _IGNORED and value not in harmless.get(name, ()):
            raise invalid(f"Unsupported parameter: '{name[:100]}' is not supported by this server; leave it out")
