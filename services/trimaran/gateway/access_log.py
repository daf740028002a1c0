"""--access-log. Of what a client sends it holds the path and the ids, and so no credential."""

from time import monotonic_ns
from typing import Any

from trimaran.model.errors import Failure
from trimaran.model.request import Request
from trimaran.telemetry.logs import Logs
from trimaran.telemetry.tracing.context import read_context

_MAX_TEXT_CHARS = 256


class AccessLogEntry:
    """One HTTP request or gRPC call. Its line is written when it first ends."""

    def __init__(self, logs: Logs, peer: str, method: bytes, target: bytes, headers: dict[bytes, bytes]) -> None:
        """A gRPC call has no `method`."""
        self._logs = logs
        self._began_ns = monotonic_ns()
        self._has_ended = False
        path = target.partition(b"?")[0]
        if not path.startswith(b"/"):  # a proxy may pass on the whole URL, with its password
            path = b"/" + path.partition(b"//")[2].partition(b"/")[2]
        self._fields: dict[str, Any] = {
            "protocol": "http" if method else "grpc",
            "peer": peer,
            "method": method.decode(),
            "path": path[:_MAX_TEXT_CHARS].decode(errors="backslashreplace"),
        }
        if context := read_context(headers):
            self._fields["trace_id"] = context.trace_id

    def add_request(self, model: str, request: Request) -> None:
        self._fields |= {"model": model, "request_id": request.id[:_MAX_TEXT_CHARS]}
        if request.trace and request.trace.is_shared:
            self._fields["trace_id"] = request.trace.trace_id

    def end_http(self, status: int, tenant: str) -> None:
        self._end({"status": status, "tenant": tenant})

    def end_grpc(self, failure: Failure | None, tenant: str) -> None:
        self._end({"grpc_status": failure.code.name if failure else "OK", "tenant": tenant})

    def _end(self, outcome: dict[str, Any]) -> None:
        if not self._has_ended:
            self._has_ended = True
            fields = self._fields | outcome | {"duration_ms": round((monotonic_ns() - self._began_ns) / 1e6, 3)}
            self._logs.write("access", "access", {name: value for name, value in fields.items() if value != ""})
