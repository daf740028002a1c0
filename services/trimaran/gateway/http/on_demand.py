"""The handler of an inference route. Under --load-on-demand it first waits for the model."""

from collections.abc import Callable
from functools import partial

from trimaran.gateway.core import Gateway
from trimaran.gateway.http.call import HttpInference
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.request import HttpRequest

Infer = Callable[[HttpInference, HttpConnection, HttpRequest, str, str], None]  # with the model's name and version


def infer_handler(gateway: Gateway, begin: Infer) -> Callable[[HttpConnection, HttpRequest, str, str], None]:
    infer, on_demand = partial(begin, HttpInference(gateway)), gateway.on_demand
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
