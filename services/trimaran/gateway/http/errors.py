"""How an error looks on HTTP."""

from collections.abc import Callable
from math import ceil

import msgspec

from trimaran.gateway.access.rates import RateLimitError
from trimaran.model.errors import Code, ServingError

# From a status and a message to a JSON body.
ErrorForm = Callable[[int, str], bytes]

_STATUSES = {
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.INTERNAL: 500,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
}
_HEADERS = {401: b"WWW-Authenticate: Bearer\r\n", 503: b"Retry-After: 1\r\n"}


class HttpError(ServingError):
    """One with a status that no code stands for."""

    def __init__(self, status: int, message: str, headers: bytes = b"") -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)
        self.status = status
        self.headers = headers


def triton_error(_status: int, message: str) -> bytes:
    return msgspec.json.encode({"error": message})


def status_and_headers(error: ServingError) -> tuple[int, bytes]:
    if isinstance(error, HttpError):
        return error.status, error.headers
    if isinstance(error, RateLimitError):
        return 429, b"Retry-After: %d\r\n" % ceil(error.wait_s)
    status = _STATUSES.get(error.code, 400)
    return status, _HEADERS.get(status, b"")


def too_large(max_body_bytes: int) -> ServingError:
    return HttpError(
        400,
        f"Request size exceeds the maximum allowed value of {max_body_bytes} bytes; "
        "use --http-max-input-size to increase the limit",
    )
