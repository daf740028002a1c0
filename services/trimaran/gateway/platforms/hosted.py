"""What SageMaker and Vertex AI share. Both pass on a KServe request, but neither its path nor all its headers."""

import re
from collections.abc import Callable

from trimaran.gateway.core import Gateway
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.on_demand import Infer, infer_handler
from trimaran.gateway.http.request import HttpRequest
from trimaran.model.errors import invalid, unavailable

_BINARY_TYPE = re.compile(rb"application/vnd\.[a-z-]+-triton\.binary\+json(?:\s*;\s*json-header-size=([^;]*))?", re.I)


def hosted_handler(gateway: Gateway, infer: Infer) -> Callable[[HttpConnection, HttpRequest, str], None]:
    handle_version = infer_handler(gateway, infer)

    def handle(connection: HttpConnection, http: HttpRequest, name: str) -> None:
        copy_json_size(http)
        handle_version(connection, http, name, "")

    return handle


def copy_json_size(http: HttpRequest) -> None:
    """Puts the size that a platform's content type gives where the KServe route looks for it."""
    if binary := _BINARY_TYPE.match(http.headers.get(b"content-type", b"")):
        if not (size := (binary[1] or b"").strip()).isdigit():
            raise invalid("the Content-Type must end with ;json-header-size=N, the size of the JSON before the tensors")
        http.headers = http.headers | {b"inference-header-content-length": size}


def default_model(gateway: Gateway, chosen: str, fix: str) -> str:
    """If none has been chosen, the one that no ensemble has as a step. Raises ServingError."""
    if chosen:
        return chosen
    models = gateway.models
    steps = {step.model_name for model in models.all for step in model.revision.config.ensemble_scheduling.step}
    names = {model.name for model in models.all} - steps
    if not models.catalog.started:
        raise unavailable("Server not ready: it is starting; try again shortly")
    if len(names) != 1:
        raise invalid(f"there is no default model, as the server does not have exactly one; {fix}")
    return names.pop()
