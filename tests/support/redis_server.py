"""A real Redis in a child process, on a free loopback port."""

import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

from redis import Redis

from tests.support.server import HOST, free_ports, peer, wait_until


class RedisServer:
    """Use it as a context manager. It saves nothing, so it is empty after each start."""

    def __init__(self, *flags, password=None):
        (self.port,) = free_ports(1)
        self.client = Redis(HOST, self.port, password=password, protocol=2)
        self.settings = {"host": HOST, "port": str(self.port)} | ({"password": password} if password else {})
        self._command = [peer("redis-server"), "--bind", HOST, "--port", str(self.port), "--save", "", *flags]
        self._command += ["--requirepass", password] if password else []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.kill()

    def start(self):
        self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        """Its connections stay open, and it answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _is_listening(self):
        assert self._process.poll() is None, "Redis exited"
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False
