"""A link for a worker, which has threads and no event loop."""

import os
import socket
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from trimaran.wire.frames import SEND_BUFFER_BYTES, FrameReader, FrameWriter
from trimaran.wire.messages import Hello, Message

_sockets: WeakSet[socket.socket] = WeakSet()


def _close_inherited() -> None:
    """If a model's forked child kept a link open, the scheduler would go on sending work to a worker that has died."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


class BlockingLink:
    """Any thread may send; one thread receives."""

    def __init__(self, path: Path, hello: Hello) -> None:
        """Raises OSError if nothing listens at `path`."""
        self._socket = socket.socket(socket.AF_UNIX)
        _sockets.add(self._socket)
        self._reader = FrameReader()
        self._writer = FrameWriter()
        self._inbox: deque[Message] = deque()
        # Re-entrant: a finalizer that runs in the middle of a send may send too. Its frame waits in the backlog.
        self._send_lock = threading.RLock()
        self._backlog: deque[Message] = deque()
        self._sending = False
        try:
            self._socket.settimeout(None)  # a model may have changed the default
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            self._socket.connect(str(path))
        except OSError:
            self._socket.close()
            raise
        self.send(hello)

    def send(self, message: Message) -> None:
        """Returns once the kernel has the bytes. A broken link is silent here, because `receive` reports it."""
        with self._send_lock:
            self._backlog.append(message)
            if self._sending:
                return
            self._sending = True
            try:
                while self._backlog:
                    for piece in self._writer.encode([self._backlog.popleft()]):
                        self._socket.sendall(piece, socket.MSG_NOSIGNAL)
            except OSError:
                self._backlog.clear()
            finally:
                self._sending = False

    def receive(self) -> Message | None:
        """The next message, or None once the link has closed."""
        while not self._inbox:
            try:
                count = self._socket.recv_into(self._reader.buffer())
            except OSError:
                return None
            if not count:
                return None
            self._inbox.extend(self._reader.advance(count))
        return self._inbox.popleft()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is in `receive`
        self._socket.close()
