"""An HTTP connection under --allowed-origins, so that the others pay nothing for it."""

from functools import cached_property

from trimaran.gateway.access.origins import OriginPolicy
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.logged import LoggedConnection
from trimaran.gateway.http.request import HttpRequest
from trimaran.model.errors import ServingError
from trimaran.model.tensor import Payload


class CrossOriginConnection(HttpConnection):
    @cached_property
    def _origin_policy(self) -> OriginPolicy:
        return OriginPolicy(self._gateway.options.access)

    def reply(self, status: int, headers: bytes = b"", body: bytes = b"") -> None:
        super().reply(status, headers + self._sharing_headers(self._current), body)

    def reply_in_pieces(self, headers: bytes, pieces: list[Payload], size_bytes: int) -> None:
        super().reply_in_pieces(headers + self._sharing_headers(self._current), pieces, size_bytes)

    def begin_chunks(self, headers: bytes) -> None:
        super().begin_chunks(headers + self._sharing_headers(self._current))

    def _error_answer(self, request: HttpRequest | None, error: ServingError) -> tuple[int, bytes, bytes]:
        status, headers, body = super()._error_answer(request, error)
        if request is not self._current:  # refused while it arrived, so `reply` does not see it
            headers += self._sharing_headers(request)
        return status, headers, body

    def _sharing_headers(self, request: HttpRequest | None) -> bytes:
        return self._origin_policy.sharing_headers(request.headers) if request else b""


class LoggedCrossOriginConnection(LoggedConnection, CrossOriginConnection):
    pass
