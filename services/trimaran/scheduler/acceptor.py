"""Accepts links, and holds each until its `Hello` says who the peer is."""

import asyncio
import logging
from collections.abc import Callable

from trimaran.wire.links.link import Link
from trimaran.wire.links.local_link import AnyLink, LocalLink
from trimaran.wire.messages import LINK_VERSION, Hello, Message, Welcome

logger = logging.getLogger(__name__)

_HELLO_TIMEOUT_S = 30


class LinkAcceptor:
    """Calls `admit` with a service's one link or a worker's two, by role. It must give each link its peer."""

    def __init__(self, address: str, admit: Callable[[Hello, dict[str, AnyLink]], None]) -> None:
        self._address = address
        self._admit = admit
        self._half_connected: dict[str, dict[str, _PendingLink]] = {}  # workers with one link so far

    def new_link(self) -> Link:
        pending_link = _PendingLink(self)
        link = pending_link.link = Link(pending_link)
        return link

    def new_local_link(self) -> LocalLink:
        pending_link = _PendingLink(self)
        link = pending_link.link = LocalLink(pending_link)
        return link

    def on_hello(self, hello: Hello, pending_link: "_PendingLink") -> None:
        pending_links: dict[str, _PendingLink] = {hello.role: pending_link}
        if hello.role == "work":
            pending_link.link.send_now(Welcome(self._address))
        if hello.worker_id:
            pending_links = self._half_connected.pop(hello.worker_id, {}) | pending_links
            if len(pending_links) < 2:
                self._half_connected[hello.worker_id] = pending_links
                return
        self._admit(hello, {role: each.link for role, each in pending_links.items()})
        for each in pending_links.values():
            each.link.peer.receive(each.unhandled)

    def on_disconnect(self, hello: Hello, pending_link: "_PendingLink") -> None:
        if self._half_connected.get(hello.worker_id, {}).get(hello.role) is pending_link:
            del self._half_connected[hello.worker_id]


class _PendingLink:
    """The peer of a link until it has said who it is and, if it is a worker, opened both its links."""

    link: AnyLink

    def __init__(self, acceptor: LinkAcceptor) -> None:
        self.unhandled: list[Message] = []
        self._acceptor = acceptor
        self._hello: Hello | None = None
        asyncio.get_running_loop().call_later(_HELLO_TIMEOUT_S, self._give_up)

    def receive(self, received: list[Message]) -> None:
        self.unhandled += received
        if self._hello is not None:
            return
        hello = self.unhandled.pop(0)
        if not isinstance(hello, Hello) or hello.version != LINK_VERSION:
            logger.error("closing a link from a peer that does not speak version %d", LINK_VERSION)
            self.link.close()
            return
        self._hello = hello
        self._acceptor.on_hello(hello, self)

    def disconnected(self) -> None:
        if self._hello is not None:
            self._acceptor.on_disconnect(self._hello, self)

    def _give_up(self) -> None:
        if self.link.peer is self:
            self.link.abort()
