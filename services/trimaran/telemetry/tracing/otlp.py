"""OpenTelemetry's protocol, as protobuf over HTTP."""

import http.client
import logging
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import closing
from urllib.parse import unquote, urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from trimaran.model.options import TraceExportOptions
from trimaran.model.trace import Span, TraceContext
from trimaran.telemetry.tracing.export import SinkAwayError
from trimaran.telemetry.tracing.spans import Trace, walk

logger = logging.getLogger(__name__)

_TIMEOUT_S = 10
_WORTH_RETRYING = (429, 502, 503, 504)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*=\s*([ -~]*)", re.ASCII)
_NAMES = {"request": "InferRequest", "forward": "forward", "compute": "compute"}


class OtlpSink:
    """Talks to its URL only: it follows no redirect and uses no proxy."""

    def __init__(self, options: TraceExportOptions) -> None:
        self._url = urlsplit(options.url)
        self._resource = _attributes({"service.name": "trimaran", "host.name": socket.gethostname()} | options.resource)
        self._headers = _headers_from_environment() | {"Content-Type": "application/x-protobuf"}

    def write(self, traces: list[Trace]) -> None:
        url, body = self._url, self._encode(traces)
        connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=_TIMEOUT_S)) as connection:
                connection.request("POST", url.path + (url.query and f"?{url.query}"), body, self._headers)
                status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            raise SinkAwayError(f"the collector at {url.netloc} cannot be reached: {error!r}") from None
        if status in _WORTH_RETRYING:
            raise SinkAwayError(f"the collector at {url.netloc} answers with status {status}")
        if status >= 300:
            raise ValueError(
                f"the collector at {url.netloc} answers with status {status}; "
                "check --trace-config=opentelemetry,url and OTEL_EXPORTER_OTLP_HEADERS"
            )

    def close(self) -> None:
        pass

    def _encode(self, traces: list[Trace]) -> bytes:
        message = ExportTraceServiceRequest()
        group = message.resource_spans.add(resource={"attributes": self._resource})
        spans = group.scope_spans.add(scope={"name": "trimaran"}).spans
        epoch_ns = time.time_ns() - time.monotonic_ns()
        for context, root, _ in traces:
            spans.extend(_span(span, parent, context, epoch_ns) for span, parent in walk(root))
            time.sleep(0)  # gives the event loop the GIL, if it waits for it
        return message.SerializeToString()


def _span(span: Span, parent: Span | None, context: TraceContext, epoch_ns: int) -> trace_pb2.Span:
    return trace_pb2.Span(
        trace_id=bytes.fromhex(context.trace_id),
        span_id=bytes.fromhex(span.id),
        parent_span_id=bytes.fromhex(parent.id if parent else context.span_id),
        trace_state=context.state,
        name=_NAMES.get(span.kind) or str(span.attributes.get("model_name", "call")),
        kind=trace_pb2.Span.SPAN_KIND_INTERNAL if parent else trace_pb2.Span.SPAN_KIND_SERVER,
        start_time_unix_nano=epoch_ns + span.start_ns,
        end_time_unix_nano=epoch_ns + span.end_ns,
        attributes=_attributes({f"triton.{key}": value for key, value in span.attributes.items()}),
        events=[trace_pb2.Span.Event(name=name, time_unix_nano=epoch_ns + at_ns) for name, at_ns in span.events],
        status=trace_pb2.Status(code=trace_pb2.Status.STATUS_CODE_ERROR, message=span.error) if span.error else None,
    )


def _attributes(values: Mapping[str, str | int]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=AnyValue(string_value=value) if isinstance(value, str) else AnyValue(int_value=value))
        for key, value in values.items()
    ]


def _headers_from_environment() -> dict[str, str]:
    """They hold credentials, so they are no flag, and no message repeats them."""
    text = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
    matches = [_HEADER.fullmatch(unquote(entry).strip()) for entry in text.split(",") if entry.strip()]
    if not all(matches):
        logger.warning("an entry of OTEL_EXPORTER_OTLP_HEADERS is ignored: the form is NAME=VALUE,NAME=VALUE")
    return {match[1]: match[2] for match in matches if match}
