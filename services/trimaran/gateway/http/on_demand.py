"""An inference route under --load-on-demand."""

from collections.abc import Callable

from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.request import HttpRequest
from trimaran.gateway.routing.on_demand import OnDemand

Infer = Callable[[HttpConnection, HttpRequest, str, str], None]


def loading_first(on_demand: OnDemand | None, infer: Infer) -> Infer:
    if on_demand is None:
        return infer

    def handle(connection: HttpConnection, http: HttpRequest, name: str, version: str) -> None:
        if not on_demand.must_wait(name):
            infer(connection, http, name, version)
            return

        def resume() -> None:
            connection.exchange = None
            try:
                infer(connection, http, name, version)
            except Exception as error:
                connection.refuse(error)

        connection.exchange = on_demand.hold(name, http.size_bytes, resume)

    return handle
