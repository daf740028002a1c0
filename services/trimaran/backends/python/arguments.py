"""Checks on what a model hands over. They return plain built-in values, which are all that a link can carry."""

from collections.abc import Mapping
from typing import SupportsIndex

from trimaran.backends.python.errors import TritonModelException, wrong_type
from trimaran.model.request import Parameter, Parameters

_INT64_MIN = -(2**63)
_UINT64_MAX = 2**64 - 1


def text(what: str, value: object) -> str:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    raise wrong_type(what, "a str", value)


def integer(what: str, value: object, minimum: int = 0) -> int:
    if not isinstance(value, SupportsIndex):
        raise wrong_type(what, "an int", value)
    number = int(value)
    if not minimum <= number <= _UINT64_MAX:
        raise TypeError(f"{what} must be from {minimum} to {_UINT64_MAX}, not {number}")
    return number


def parameters(values: object) -> Parameters | None:
    if values is None:
        return None
    if not isinstance(values, Mapping):
        raise TritonModelException(f"Expect parameters to be a dict, got {type(values)}")
    for key in values:
        if not isinstance(key, str):
            raise TritonModelException(f"Expect parameters keys to have type str, found type {type(key)}")
    return {text("a parameter's name", key): _parameter(key, value) for key, value in values.items()} or None


def _parameter(key: str, value: object) -> Parameter:
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return integer(f"parameter '{key}'", value, _INT64_MIN)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return text(f"parameter '{key}'", value)
    raise TritonModelException(
        f"Expect parameters values to have type bool/int/str, found type {type(value)} for '{key}'"
    )
