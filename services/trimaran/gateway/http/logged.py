"""An HTTP connection under --access-log, so that the others pay nothing for it."""

from trimaran.gateway.access_log import AccessLogEntry
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.request import HttpRequest
from trimaran.model.errors import ServingError
from trimaran.model.tensor import Payload

_CLIENT_LEFT = 499  # as nginx has it


class LoggedConnection(HttpConnection):
    _rejected: tuple[AccessLogEntry, HttpRequest] | None = None  # it is answered after the requests before it

    def reply(self, status: int, headers: bytes = b"", body: bytes = b"") -> None:
        self._log(status)
        super().reply(status, headers, body)

    def reply_in_pieces(self, headers: bytes, pieces: list[Payload], size_bytes: int) -> None:
        self._log(200)
        super().reply_in_pieces(headers, pieces, size_bytes)

    def send_chunk(self, data: bytes) -> None:
        if not data:
            self._log(200)
        super().send_chunk(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._log(_CLIENT_LEFT)
        super().connection_lost(exc)

    def _handle(self, request: HttpRequest) -> None:
        self.log_entry = self._begin(request)
        super()._handle(request)

    def _reject(self, error: ServingError) -> None:
        if self._parser is not None:
            head = self._head or HttpRequest(b"-", self._target if self._is_midway else b"", {}, [])
            self._rejected = self._begin(head), head
        super()._reject(error)

    def _begin(self, request: HttpRequest) -> AccessLogEntry:
        return AccessLogEntry(self._gateway.logs, self.peer, request.method, request.target, request.headers)

    def _log(self, status: int) -> None:
        if self.log_entry and self._current:
            self.log_entry.end_http(status, self._current.caller.tenant)
        elif self._rejected:
            log_entry, head = self._rejected
            log_entry.end_http(status, head.caller.tenant)
