"""A link between two services that share an event loop. Messages cross it as the objects they are."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TypeAlias

from trimaran.wire.links.link import Link, Peer
from trimaran.wire.messages import Message

logger = logging.getLogger(__name__)


class LocalLink:
    """One end, with `Link`'s contract. Both ends share the objects sent, so neither may change those in use.

    While either peer is in `receive`, nothing is delivered to either: it waits, in order, for the end of the turn.
    So a peer is never re-entered, and never hears an answer from inside its own `send_now` or `flush`.
    """

    unsent_bytes = 0

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.is_open = False
        self._call_soon = asyncio.get_running_loop().call_soon
        self._other = self
        self._outbox: list[Message] = []
        self._is_delivering = False

    def join(self, other: "LocalLink") -> None:
        self._other, other._other = other, self
        self.is_open = other.is_open = True

    def send(self, message: Message) -> None:
        """Never delivers before it returns."""
        if self.is_open:
            if not self._outbox:
                self._call_soon(self.flush)  # uvloop runs this before it next polls
            self._outbox.append(message)

    def send_all(self, messages: Sequence[Message]) -> None:
        if self.is_open:
            if not self._outbox:
                self._call_soon(self.flush)
            self._outbox += messages

    def send_now(self, message: Message) -> None:
        if self._is_delivering or self._other._is_delivering:
            self.send(message)
        elif self.is_open:
            self._outbox.append(message)
            self.flush()

    def flush(self) -> None:
        if not self._outbox or self._is_delivering or self._other._is_delivering:
            return
        messages, self._outbox = self._outbox, []
        self._is_delivering = True
        try:
            self._other.peer.receive(messages)
        except Exception:  # as on a socket, the fault ends the link's requests and does not reach the sender
            logger.exception("closing a link whose peer failed")
            self.abort()
        finally:
            self._is_delivering = False

    def keep_alive(self, *, peer_beats: bool = True) -> None:
        """Neither end can freeze or be cut off without the other."""

    def close(self) -> None:
        """What this end has sent still arrives. Both peers hear of the end in a later turn."""
        if self.is_open:
            self.is_open = self._other.is_open = False
            self._other._outbox = []
            self._call_soon(self._disconnect)
            self._call_soon(self._other._disconnect)

    def abort(self) -> None:
        self._outbox = []
        self.close()

    def _disconnect(self) -> None:
        self.peer.disconnected()


AnyLink: TypeAlias = Link | LocalLink
