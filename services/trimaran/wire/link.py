"""A link for a service that runs an event loop."""

import asyncio
import socket
from typing import Protocol, cast

from trimaran.wire.frames import SEND_BUFFER_BYTES, FrameReader, FrameWriter
from trimaran.wire.messages import Message

# A frame this full leaves at once, so that the peer works on it while the rest of a burst is made ready.
FRAME_MESSAGES = 12


class Peer(Protocol):
    """What stands for the other end of a link."""

    def receive(self, messages: list[Message]) -> None: ...

    def disconnected(self) -> None: ...


class Link(asyncio.BufferedProtocol):
    """What is sent in one turn of the event loop leaves together, by its end. Sending on a closed link does nothing."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self._call_soon = asyncio.get_running_loop().call_soon
        self._reader = FrameReader()
        self._writer = FrameWriter()
        self._outbox: list[Message] = []
        self._transport: asyncio.Transport | None = None

    def send(self, message: Message) -> None:
        """The message must not change until the end of this turn."""
        if not self._outbox:
            self._call_soon(self.flush)
        self._outbox.append(message)
        if len(self._outbox) >= FRAME_MESSAGES:
            self.flush()

    def send_now(self, message: Message) -> None:
        self._outbox.append(message)
        self.flush()

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._transport is not None and not self._transport.is_closing():
            self._transport.writelines(self._writer.encode(messages))

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def close(self) -> None:
        self.flush()
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        # An exception here makes the event loop log it and close the link, which ends the peer's requests.
        if messages := self._reader.advance(nbytes):
            self.peer.receive(messages)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.peer.disconnected()
