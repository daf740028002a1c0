"""Reads a client's `traceparent` and `tracestate` headers, with OpenTelemetry's propagator."""

import logging
from collections.abc import Mapping

from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trimaran.model.trace import TraceContext

_PROPAGATOR = TraceContextTextMapPropagator()

logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # or any client could fill the log with warnings


def read_context(headers: Mapping[bytes, bytes]) -> TraceContext | None:
    """As the standard asks, a header that is malformed counts as absent."""
    if b"traceparent" not in headers:
        return None
    carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in _PROPAGATOR.fields}
    span = get_current_span(_PROPAGATOR.extract(carrier)).get_span_context()
    if not span.is_valid:
        return None
    state = span.trace_state.to_header()
    return TraceContext(f"{span.trace_id:032x}", f"{span.span_id:016x}", span.trace_flags.sampled, state)
