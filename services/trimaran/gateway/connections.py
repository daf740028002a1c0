"""A listening socket and the connections that it has accepted."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from trimaran.model.options import Listener

# Closing a socket that the client still writes to resets it, and the client would lose our last answer. So we close our
# direction, and give the client this long to close its own.
LINGER_S = 5


class Connection(Protocol):
    def shut_down(self) -> None:
        """Finish what is open, take no more, and close."""


class Connections:
    def __init__(self) -> None:
        self._open: set[Connection] = set()
        self._is_draining = False
        self._one_closed = asyncio.Event()

    async def listen(self, listener: Listener, accept: Callable[[], asyncio.BaseProtocol]) -> None:
        self._accept = accept
        self._listening = socket.socket(fileno=listener.descriptor)
        self._listening.setblocking(False)
        # Accepted sockets inherit this. Without it, the connection of a client whose host vanished stays for ever.
        self._listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(accept, sock=self._listening.dup(), backlog=socket.SOMAXCONN)

    def add(self, connection: Connection) -> None:
        self._open.add(connection)
        if self._is_draining:
            connection.shut_down()

    def remove(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._one_closed.set()

    async def drain(self) -> None:
        latecomers = self._stop_listening()
        self._is_draining = True
        for connection in list(self._open):
            connection.shut_down()
        loop = asyncio.get_running_loop()
        adoptions = (loop.connect_accepted_socket(self._accept, each) for each in latecomers)
        # The sleep is for one that was accepted in this turn, and is added in the next.
        await asyncio.gather(asyncio.sleep(0), *adoptions, return_exceptions=True)
        while self._open:
            self._one_closed.clear()
            await self._one_closed.wait()

    def _stop_listening(self) -> list[socket.socket]:
        """Returns the connections in the kernel's queue, which closing would reset."""
        self._server.close()
        queued = []
        with self._listening, suppress(OSError):
            for _ in range(socket.SOMAXCONN):
                queued.append(self._listening.accept()[0])
        return queued
