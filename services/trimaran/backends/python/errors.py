"""The errors that a model raises, returns and receives."""

from enum import IntEnum
from typing import Final

from trimaran.model.errors import Code, Failure, ServingError


class TritonModelException(Exception):
    """Raised by a model that cannot go on, and by this API when it is misused."""


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


_SERVER_CODES = {
    ErrorCode.UNKNOWN: Code.UNKNOWN,
    ErrorCode.INTERNAL: Code.INTERNAL,
    ErrorCode.NOT_FOUND: Code.NOT_FOUND,
    ErrorCode.INVALID_ARG: Code.INVALID_ARGUMENT,
    ErrorCode.UNAVAILABLE: Code.UNAVAILABLE,
    ErrorCode.UNSUPPORTED: Code.UNIMPLEMENTED,
    ErrorCode.ALREADY_EXISTS: Code.ALREADY_EXISTS,
    ErrorCode.CANCELLED: Code.CANCELLED,
}
# The server has more codes than a model does. Triton reports timeouts and overload as UNAVAILABLE.
_MODEL_CODES = {server: model for model, server in _SERVER_CODES.items()} | {
    Code.DEADLINE_EXCEEDED: ErrorCode.UNAVAILABLE,
    Code.RESOURCE_EXHAUSTED: ErrorCode.UNAVAILABLE,
}


class TritonError:
    """The error of one response. The client gets its message, and a status that follows from its code."""

    __slots__ = ("_code", "_message")

    UNKNOWN: Final = ErrorCode.UNKNOWN
    INTERNAL: Final = ErrorCode.INTERNAL
    NOT_FOUND: Final = ErrorCode.NOT_FOUND
    INVALID_ARG: Final = ErrorCode.INVALID_ARG
    UNAVAILABLE: Final = ErrorCode.UNAVAILABLE
    UNSUPPORTED: Final = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS: Final = ErrorCode.ALREADY_EXISTS
    CANCELLED: Final = ErrorCode.CANCELLED

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        if isinstance(message, bytes):
            message = message.decode(errors="backslashreplace")
        if not isinstance(message, str):
            raise wrong_type("a TritonError's message", "a str", message)
        if not isinstance(code, ErrorCode):
            raise wrong_type("a TritonError's code", "a constant such as TritonError.INVALID_ARG", code)
        self._message = message
        self._code = code

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"


def to_failure(error: TritonError) -> Failure:
    return ServingError(_SERVER_CODES[error.code()], error.message()).failure


def from_failure(failure: Failure) -> TritonError:
    return TritonError(failure.message, _MODEL_CODES.get(failure.code, ErrorCode.UNKNOWN))


def wrong_type(what: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {expected}, not {type(value).__name__}")
