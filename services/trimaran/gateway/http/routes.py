"""Which function answers which path."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from trimaran.gateway.compression import WINDOW_BITS, decompress
from trimaran.gateway.core import Gateway, HeaderRules
from trimaran.gateway.health import deep_health
from trimaran.gateway.http.connection import JSON, Handler, HttpConnection, HttpRequest, too_large
from trimaran.gateway.http.generate import generate
from trimaran.gateway.http.infer import HttpInference
from trimaran.gateway.http.json_codec import encode
from trimaran.gateway.http.manage import HttpManagement
from trimaran.gateway.http.on_demand import loading_first
from trimaran.gateway.scheduler_link import as_serving_error
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.telemetry.merging import merge_pages
from trimaran.telemetry.siblings import offered_pages
from trimaran.wire.messages import AskMetrics
from trimaran.wire.tasks import spawn

_GET, _POST = (b"GET",), (b"POST",)
_MODEL = r"/v2/models/([^/]+)(?:/versions/(\d+))?"
_REPOSITORY = r"/v2/repository(?:/([^/]+))?"
_REGION = r"(?:/region/([^/]+))?"
_ORIGIN = re.compile(r"^https?://[^/]*")  # a proxy may pass on the whole URL
_PROMETHEUS_TEXT = b"Content-Type: text/plain; charset=utf-8\r\n"


class _Route(NamedTuple):
    methods: tuple[bytes, ...]
    pattern: str
    category: str  # as --http-restricted-api names it
    handle: Callable[..., None]  # takes the connection, the request and the pattern's groups


def api_routes(gateway: Gateway) -> Handler:
    options = gateway.options.http
    rules = HeaderRules(options.restricted, options.header_forward_pattern)
    inference, manage = HttpInference(gateway, rules), HttpManagement(gateway)
    loading = partial(loading_first, gateway.on_demand)
    routes = [
        _Route(_POST, f"{_MODEL}/infer", "inference", loading(inference.infer)),
        _Route(_POST, f"{_MODEL}/generate", "inference", loading(partial(generate, inference, False))),
        _Route(_POST, f"{_MODEL}/generate_stream", "inference", loading(partial(generate, inference, True))),
        _Route(_GET, "/v2/health/live", "health", _json(manage.live)),
        _Route(_GET, "/v2/health/ready", "health", _json(manage.ready)),
        _Route(_GET, "/v2/health/deep", "health", partial(_deep_health, gateway)),
        _Route(_GET, f"{_MODEL}/health/deep", "health", partial(_deep_health, gateway)),
        _Route(_GET, f"{_MODEL}/ready", "health", _json(manage.model_ready)),
        _Route(_GET, "/v2/models/stats", "statistics", _json(manage.statistics)),
        _Route(_GET, f"{_MODEL}/stats", "statistics", _json(manage.statistics)),
        _Route(_GET, "/v2", "metadata", _json(manage.server_metadata)),
        _Route(_GET, _MODEL, "metadata", _json(manage.model_metadata)),
        _Route(_GET, f"{_MODEL}/config", "model-config", _json(manage.model_config)),
        _Route(_POST, f"{_REPOSITORY}/index", "model-repository", _json(manage.index)),
        _Route(_POST, f"{_REPOSITORY}/models/([^/]+)/load", "model-repository", _json(manage.load)),
        _Route(_POST, f"{_REPOSITORY}/models/([^/]+)/unload", "model-repository", _json(manage.unload)),
        _Route(_GET, f"/v2/systemsharedmemory{_REGION}/status", "shared-memory", _json(manage.regions)),
        _Route(_POST, f"/v2/systemsharedmemory{_REGION}/register", "shared-memory", _json(manage.register)),
        _Route(_POST, f"/v2/systemsharedmemory{_REGION}/unregister", "shared-memory", _json(manage.unregister)),
        _Route(_GET, f"/v2/cudasharedmemory{_REGION}/status", "shared-memory", _json(manage.cuda_regions)),
        _Route(_POST, f"/v2/cudasharedmemory{_REGION}/register", "shared-memory", _json(manage.cuda_register)),
        _Route(_POST, f"/v2/cudasharedmemory{_REGION}/unregister", "shared-memory", _json(manage.cuda_unregister)),
        _Route(_GET + _POST, "/v2/logging", "logging", _json(manage.log_settings)),
        _Route(_GET + _POST, "/v2/trace/setting", "trace", _json(manage.trace_settings)),
        _Route(_GET + _POST, f"{_MODEL}/trace/setting", "trace", _json(manage.trace_settings)),
    ]
    return _Router(routes, rules, options.max_body_bytes).handle


def metrics_routes(gateway: Gateway) -> Handler:
    async def scrape(_: HttpRequest) -> tuple[bytes, bytes]:
        pages = [await gateway.scheduler.ask(AskMetrics()), *await offered_pages(gateway.options)]
        return _PROMETHEUS_TEXT, merge_pages(pages).encode()

    return _Router([_Route(_GET, "/metrics/?", "", _later(scrape))], HeaderRules({}, ""), 0).handle


class _Router:
    def __init__(self, routes: list[_Route], rules: HeaderRules, max_body_bytes: int) -> None:
        self._routes = [(re.compile(route.pattern, re.ASCII), route) for route in routes]
        self._rules = rules
        self._max_body_bytes = max_body_bytes
        self._match = lru_cache(maxsize=1024)(self._search)

    def handle(self, connection: HttpConnection, request: HttpRequest) -> None:
        route, arguments = self._match(request.target)
        if request.method not in route.methods:
            connection.reply(
                405, b"%bAllow: %b\r\n" % (JSON, b", ".join(route.methods)), b'{"error":"Method Not Allowed"}'
            )
            return
        if self._rules.required and (key := self._rules.missing_key(route.category, request.headers)):
            raise ServingError(Code.PERMISSION_DENIED, f"This API is restricted, expecting header '{key}'")
        if b"content-encoding" in request.headers:
            request.body = self._decompressed(request)
        route.handle(connection, request, *arguments)

    def _search(self, target: bytes) -> tuple[_Route, list[str]]:
        path = _ORIGIN.sub("", target.partition(b"?")[0].decode(errors="replace"))
        for pattern, route in self._routes:
            if match := pattern.fullmatch(path):
                return route, [unquote(group) for group in match.groups("")]
        raise ServingError(Code.NOT_FOUND, "Not Found")

    def _decompressed(self, request: HttpRequest) -> bytes:
        encoding = request.headers[b"content-encoding"].lower()
        if encoding in (b"", b"identity"):
            return request.body
        if encoding not in WINDOW_BITS:
            problem = f"Unsupported compression type '{encoding.decode('latin-1')}'; use gzip or deflate"
            raise ServingError(Code.UNIMPLEMENTED, problem)
        body = decompress(request.body, encoding, self._max_body_bytes)
        if body is None:
            raise invalid(too_large(self._max_body_bytes))
        return body


def _deep_health(gateway: Gateway, connection: HttpConnection, _: HttpRequest, *model: str) -> None:
    """The body is the same report whatever the status."""

    async def answer() -> None:
        try:
            report = await deep_health(gateway, *model)
        except Exception as error:
            connection.fail(as_serving_error(error).failure)
        else:
            connection.reply(503 if report.status == "failing" else 200, JSON, encode(report))

    spawn(answer())


def _json(call: Callable[..., Awaitable[Any]]) -> Callable[..., None]:
    async def encoded(request: HttpRequest, *arguments: str) -> tuple[bytes, bytes]:
        try:
            document = await call(request, *arguments)
        except UnicodeError:
            raise invalid("the request holds text that is not valid UTF-8") from None
        return (b"", b"") if document is None else (JSON, encode(document))

    return _later(encoded)


def _later(call: Callable[..., Awaitable[tuple[bytes, bytes]]]) -> Callable[..., None]:
    """Answers with the headers and the body that a coroutine returns."""

    async def answer(connection: HttpConnection, request: HttpRequest, *arguments: str) -> None:
        try:
            headers, body = await call(request, *arguments)
        except Exception as error:
            connection.fail(as_serving_error(error).failure)
        else:
            connection.reply(200, headers, body)

    def handle(*arguments: Any) -> None:
        spawn(answer(*arguments))

    return handle
