"""TLS for a socket that one thread reads while another writes, which `ssl.SSLSocket` does not allow."""

import socket
import ssl
import threading

_CHUNK_BYTES = 256 * 1024


class TlsSocket:
    """The lock covers the cipher's state and never a wait. Callers take turns to send."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext) -> None:
        self._plain = plain
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing)
        self._lock = threading.RLock()
        while not self._handshake():
            if not self._fill():
                raise ConnectionResetError("it hung up; are the --cluster-tls-* flags the same on both?")

    def sendall(self, data: bytes | bytearray | memoryview, flags: int = 0) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK_BYTES):
            with self._lock:
                self._tls.write(view[start : start + _CHUNK_BYTES])
                encrypted = self._outgoing.read()
            self._plain.sendall(encrypted, flags)

    def recv_into(self, buffer: memoryview) -> int:
        while True:
            try:
                with self._lock:
                    plain = self._tls.read(min(len(buffer), _CHUNK_BYTES))
            except ssl.SSLWantReadError:
                if not self._fill():
                    return 0
            else:
                buffer[: len(plain)] = plain
                return len(plain)

    def _handshake(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        else:
            return True
        finally:
            self._plain.sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)

    def _fill(self) -> int:
        encrypted = self._plain.recv(_CHUNK_BYTES)
        with self._lock:
            return self._incoming.write(encrypted)
