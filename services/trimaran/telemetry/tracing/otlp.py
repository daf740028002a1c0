"""Hands traces to OpenTelemetry's OTLP/HTTP exporter, which reads the OTEL_EXPORTER_OTLP_* variables."""

import logging
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceState

from trimaran.model.options import TraceExportOptions
from trimaran.telemetry.tracing.export import SinkAwayError
from trimaran.telemetry.tracing.spans import Trace, walk

_WORTH_RETRYING = (429, 502, 503, 504)
_NAMES = {"request": "InferRequest", "forward": "forward", "compute": "compute"}
_SCOPE = InstrumentationScope("trimaran")


def _hide_header(record: logging.LogRecord) -> bool:
    record.msg, record.args = "an entry of OTEL_EXPORTER_OTLP_HEADERS is ignored: the form is NAME=VALUE,NAME=VALUE", ()
    return True


logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)  # it would quote the entry, which is a credential
logging.getLogger(OTLPSpanExporter.__module__).disabled = True  # it logs every try; `Exporter` does so once a minute


class _Session(requests.Session):
    """The exporter tells only whether it succeeded, and takes a redirect for success. This keeps what happened."""

    outcome: requests.Response | OSError | None = None

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        try:
            self.outcome = super().send(request, **options)
        except OSError as error:
            self.outcome = error
            raise
        return self.outcome


class _Batch(list[ReadableSpan]):
    """Gives the event loop the GIL between spans, as the exporter takes tens of milliseconds to encode a full batch."""

    def __iter__(self) -> Iterator[ReadableSpan]:
        for span in super().__iter__():
            time.sleep(0)
            yield span


class OtlpSink:
    """Talks to its URL only: it follows no redirect and uses no proxy."""

    def __init__(self, options: TraceExportOptions) -> None:
        self._collector = f"the collector at {urlsplit(options.url).netloc}"
        self._resource = Resource({"service.name": "trimaran", "host.name": socket.gethostname()} | options.resource)
        self._session = _Session()
        self._session.trust_env = False
        self._exporter = OTLPSpanExporter(options.url, session=self._session)
        if self._session.verify is True:  # no variable names an authority, so the system's count, not certifi's
            system = ssl.get_default_verify_paths()
            self._session.verify = system.cafile or system.capath or True

    def write(self, traces: list[Trace]) -> None:
        """The exporter tries again by itself, as Retry-After asks, until its timeout."""
        self._session.outcome = None
        self._exporter.export(_Batch(span for trace in traces for span in self._spans(trace)))
        self._check(self._session.outcome)

    def close(self) -> None:
        self._session.close()

    def _check(self, outcome: requests.Response | OSError | None) -> None:
        fix = "check --trace-config=opentelemetry,url and OTEL_EXPORTER_OTLP_HEADERS"
        if outcome is None:
            raise ValueError(f"no request to {self._collector} could be made; {fix}")
        if isinstance(outcome, OSError):
            reason = getattr(outcome.__context__, "reason", outcome)  # without the URL, whose query may hold a key
            raise SinkAwayError(f"{self._collector} cannot be reached: {reason}")
        problem = f"{self._collector} answers with status {outcome.status_code}"
        if outcome.status_code in _WORTH_RETRYING:
            retry_after_s = None
            with suppress(urllib3.exceptions.InvalidHeader):
                retry_after_s = urllib3.Retry().get_retry_after(outcome.raw)
            raise SinkAwayError(problem, retry_after_s or 0)
        if outcome.status_code >= 300:
            raise ValueError(f"{problem}; {fix}")

    def _spans(self, trace: Trace) -> Iterator[ReadableSpan]:
        epoch_ns = time.time_ns() - time.monotonic_ns()
        trace_id, state = int(trace.context.trace_id, 16), TraceState.from_header([trace.context.state])
        for span, parent in walk(trace.root):
            parent_id = parent.id if parent else trace.context.span_id
            yield ReadableSpan(
                _NAMES.get(span.kind) or str(span.attributes.get("model_name", "call")),
                SpanContext(trace_id, int(span.id, 16), is_remote=False, trace_state=state),
                SpanContext(trace_id, int(parent_id, 16), is_remote=not parent) if parent_id else None,
                self._resource,
                attributes={f"triton.{key}": value for key, value in span.attributes.items()},
                events=[Event(name, timestamp=epoch_ns + at_ns) for name, at_ns in span.events],
                kind=SpanKind.INTERNAL if parent else SpanKind.SERVER,
                status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
                start_time=epoch_ns + span.start_ns,
                end_time=epoch_ns + span.end_ns,
                instrumentation_scope=_SCOPE,
            )
        time.sleep(0)  # gives the event loop the GIL, if it waits for it
