"""Opens and accepts links on an event loop, at an address of either kind."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import cast

from trimaran.model.errors import unavailable
from trimaran.wire import addresses
from trimaran.wire.links import handshake
from trimaran.wire.links.link import Link, Peer
from trimaran.wire.links.local_link import AnyLink, LocalLink
from trimaran.wire.security.credentials import Credentials

logger = logging.getLogger(__name__)

_BACKLOG = 1024
_WARNING_INTERVAL_S = 5

_in_process: dict[str, Callable[[], LocalLink]] = {}  # by address


async def dial(address: str, credentials: Credentials, peer: Peer) -> AnyLink:
    """Raises OSError: a HandshakeError if something answers that is no scheduler of this cluster."""
    if accept := _in_process.get(address):
        local = LocalLink(peer)
        local.join(accept())
        return local
    loop, link = asyncio.get_running_loop(), Link(peer)
    if addresses.is_unix(address):
        await loop.create_unix_connection(lambda: link, address.removeprefix(addresses.UNIX))
        return link
    outcome: asyncio.Queue[OSError | None] = asyncio.Queue()
    protocol = _HandshakeProtocol(handshake.as_dialler(credentials), lambda: link, outcome.put_nowait)
    async with asyncio.timeout(handshake.TIMEOUT_S):
        await loop.create_connection(lambda: protocol, *addresses.split(address), ssl=credentials.dialling_tls())
    if error := await outcome.get():
        raise error
    return link


def accept_in_process(address: str, new_link: Callable[[], LocalLink]) -> None:
    """From now on, whoever dials the address from this process gets a link with no socket."""
    _in_process[address] = new_link


async def listen(address: str, credentials: Credentials, new_link: Callable[[], Link]) -> asyncio.Server:
    """A server that is bound, and refuses until `start_serving`. Raises ServingError.

    Over TCP, a link is made only for a peer that has proved itself.
    """
    loop = asyncio.get_running_loop()
    if addresses.is_unix(address):
        path = Path(address.removeprefix(addresses.UNIX))
        path.unlink(missing_ok=True)
        return await loop.create_unix_server(new_link, path, backlog=_BACKLOG, start_serving=False)

    credentials.require_secret()
    quiet_until_s = 0.0

    def warn(error: OSError | None) -> None:
        nonlocal quiet_until_s
        if isinstance(error, handshake.HandshakeError) and monotonic() >= quiet_until_s:
            quiet_until_s = monotonic() + _WARNING_INTERVAL_S
            logger.warning("refused a link from %s", error)

    tls = credentials.listening_tls()
    try:
        return await loop.create_server(
            lambda: _HandshakeProtocol(handshake.as_listener(credentials), new_link, warn),
            *addresses.split(address),
            backlog=_BACKLOG,
            start_serving=False,
            ssl=tls,
            ssl_handshake_timeout=handshake.TIMEOUT_S if tls else None,
        )
    except OSError as error:
        raise unavailable(f"cannot listen for links on {address}: {error.strerror}; see --link-port") from None


class _HandshakeProtocol(asyncio.BufferedProtocol):
    """Runs a handshake, reading no byte beyond it, and then gives the connection to a link."""

    def __init__(
        self, steps: handshake.Handshake, new_link: Callable[[], Link], ended: Callable[[OSError | None], None]
    ) -> None:
        self._steps = steps
        self._new_link = new_link
        self._ended = ended
        self._error: OSError = ConnectionResetError("it hung up; are the --cluster-tls-* flags the same on both?")
        self._buffer = bytearray()
        self._filled = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(handshake.TIMEOUT_S, self._give_up)
        self._begin(*next(self._steps))

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        try:
            while self._filled == len(self._buffer):
                self._begin(*self._steps.send(bytes(self._buffer)))
        except StopIteration:
            self._timer.cancel()
            link = self._new_link()
            self._transport.set_protocol(link)
            link.connection_made(self._transport)
            self._ended(None)
        except handshake.HandshakeError as error:
            host = (self._transport.get_extra_info("peername") or ("a peer",))[0]
            self._error = handshake.HandshakeError(f"{host}: {error}")
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._ended(self._error)

    def _begin(self, to_send: bytes, to_read: int) -> None:
        self._transport.write(to_send)
        self._buffer, self._filled = bytearray(to_read), 0

    def _give_up(self) -> None:
        self._error = TimeoutError(f"it said nothing for {handshake.TIMEOUT_S} s")
        self._transport.abort()
