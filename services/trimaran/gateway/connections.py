"""A listening socket and the connections that it has accepted."""

import asyncio
import socket
from collections.abc import Callable
from typing import Protocol

from trimaran.model.options import Listener


class Connection(Protocol):
    def shut_down(self) -> None:
        """Finish what is open, take no more, and close."""


class Connections:
    def __init__(self) -> None:
        self._open: set[Connection] = set()
        self._is_draining = False
        self._drained = asyncio.Event()

    async def listen(self, listener: Listener, accept: Callable[[], asyncio.Protocol]) -> None:
        listening = socket.socket(fileno=listener.descriptor)
        self._server = await asyncio.get_running_loop().create_server(accept, sock=listening, backlog=socket.SOMAXCONN)

    def add(self, connection: Connection) -> None:
        self._open.add(connection)
        if self._is_draining:
            connection.shut_down()

    def remove(self, connection: Connection) -> None:
        self._open.discard(connection)
        if self._is_draining and not self._open:
            self._drained.set()

    async def drain(self) -> None:
        self._server.close()
        self._is_draining = True
        for connection in list(self._open):
            connection.shut_down()
        if self._open:
            await self._drained.wait()
