"""The forms of --trace-config's OpenTelemetry settings, and the standard variables that stand in for them."""

import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from trimaran.cli.flags.values import Form, integer

_PATH = "/v1/traces"


def _url(text: str) -> str:
    """The text may hold a password, so an error does not repeat it."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"expected an OTLP/HTTP address such as http://collector:4318{_PATH}; gRPC is not supported")
    if "@" in url.netloc:
        raise ValueError("the address must hold no credentials; give them in OTEL_EXPORTER_OTLP_HEADERS")
    return url._replace(path=url.path if url.path.strip("/") else _PATH).geturl()


def _attribute(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise ValueError("expected KEY=VALUE, such as service.name=ranker")
    return key.strip(), value.strip()


ATTRIBUTE = Form("KEY=VALUE", _attribute)
ATTRIBUTES = Form("KEY=VALUE,...", lambda text: [_attribute(unquote(each)) for each in text.split(",") if each.strip()])

# By the setting's name: its field of TraceExportOptions, its form and its variable.
EXPORT_SETTINGS = {
    "url": ("url", Form("URL", _url), "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
    "bsp_max_queue_size": ("max_queue_spans", integer("SPANS", least=1), "OTEL_BSP_MAX_QUEUE_SIZE"),
    "bsp_schedule_delay": ("delay_ms", integer("MS", least=1), "OTEL_BSP_SCHEDULE_DELAY"),
    "bsp_max_export_batch_size": ("max_batch_spans", integer("SPANS", least=1), "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"),
}


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that are set. The address for every signal gives the one for traces."""
    found = {name: value.strip() for name, value in environment.items() if name.startswith("OTEL_") and value.strip()}
    if base := found.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        found.setdefault("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", base.rstrip("/") + _PATH)
    return found
