"""The first moments of a link, until it is known whom it stands for."""

import asyncio
import logging
from collections.abc import Callable

from trimaran.wire.links.link import Link
from trimaran.wire.links.local_link import AnyLink, LocalLink
from trimaran.wire.messages import LINK_VERSION, Hello, Message, Welcome

logger = logging.getLogger(__name__)

_PATIENCE_S = 30


class Reception:
    """Calls `admit` with a caller's one link or a worker's two, by role. It must give each link its peer."""

    def __init__(self, address: str, admit: Callable[[Hello, dict[str, AnyLink]], None]) -> None:
        self._address = address
        self._admit = admit
        self._half_connected: dict[str, dict[str, _Greeter]] = {}  # workers with one link so far

    def new_link(self) -> Link:
        greeter = _Greeter(self)
        link = greeter.link = Link(greeter)
        return link

    def new_local_link(self) -> LocalLink:
        greeter = _Greeter(self)
        link = greeter.link = LocalLink(greeter)
        return link

    def greeted(self, hello: Hello, greeter: "_Greeter") -> None:
        greeters: dict[str, _Greeter] = {hello.role: greeter}
        if hello.role == "work":
            greeter.link.send_now(Welcome(self._address))
        if hello.worker_id:
            greeters = self._half_connected.pop(hello.worker_id, {}) | greeters
            if len(greeters) < 2:
                self._half_connected[hello.worker_id] = greeters
                return
        self._admit(hello, {role: each.link for role, each in greeters.items()})
        for each in greeters.values():
            each.link.peer.receive(each.unhandled)

    def left(self, hello: Hello, greeter: "_Greeter") -> None:
        if self._half_connected.get(hello.worker_id, {}).get(hello.role) is greeter:
            del self._half_connected[hello.worker_id]


class _Greeter:
    """Stands for a peer until it has said who it is and, if it is a worker, opened both its links."""

    link: AnyLink

    def __init__(self, reception: Reception) -> None:
        self.unhandled: list[Message] = []
        self._reception = reception
        self._hello: Hello | None = None
        asyncio.get_running_loop().call_later(_PATIENCE_S, self._give_up)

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
        self._reception.greeted(hello, self)

    def disconnected(self) -> None:
        if self._hello is not None:
            self._reception.left(self._hello, self)

    def _give_up(self) -> None:
        if self.link.peer is self:
            self.link.abort()
