"""The `traceparent` and `tracestate` headers of W3C's Trace Context."""

import re
from collections.abc import Mapping
from random import getrandbits

from trimaran.model.trace import TraceContext

_PARENT = re.compile(rb"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_STATE = re.compile(rb"[\t -~]{1,512}")
_SAMPLED = 1


def read_context(headers: Mapping[bytes, bytes]) -> TraceContext | None:
    """As the standard asks, a header that is malformed counts as absent."""
    if b"traceparent" not in headers or not (match := _PARENT.fullmatch(headers[b"traceparent"].strip())):
        return None
    version, trace_id, span_id, flags, later_fields = match.groups()
    if later_fields and version == b"00":
        return None
    state = headers.get(b"tracestate", b"").strip()
    is_sampled = bool(int(flags, 16) & _SAMPLED)
    return TraceContext(
        trace_id.decode(), span_id.decode(), is_sampled, state.decode() if _STATE.fullmatch(state) else ""
    )


def as_headers(context: TraceContext) -> dict[str, str]:
    headers = {"traceparent": f"00-{context.trace_id}-{context.span_id}-{context.is_recorded:02x}"}
    return headers | {"tracestate": context.state} if context.state else headers


def new_trace_id() -> str:
    return f"{getrandbits(128) or 1:032x}"


def new_span_id() -> str:
    return f"{getrandbits(64) or 1:016x}"
