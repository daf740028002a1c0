"""The servers of one setup: Triton, and Trimaran once for each gRPC transport."""

from contextlib import ExitStack
from dataclasses import dataclass

import grpc

from tests.support.server import Server

TRITON = "triton"


@dataclass(frozen=True)
class Target:
    """Where a step sends its calls."""

    http_port: int
    metrics_port: int
    channel: grpc.Channel


class Fleet(ExitStack):
    """Starts each server when a case first needs it, and plays a case once at most on each."""

    def __init__(self, setup, repository):
        super().__init__()
        self._setup = setup
        self._repository = repository
        self._targets = {}
        self._played = {}
        setup.write(repository)

    def play(self, case, server):
        """`server` is TRITON or one of Trimaran's transports."""
        if (case, server) not in self._played:
            self._played[case, server] = case.play(self._target(server))
        return self._played[case, server]

    def _target(self, name):
        if name not in self._targets:
            self._targets[name] = None  # so that a server that cannot start is tried once, not for every case
            server = self.enter_context(self._server(name))
            channel = self.enter_context(grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}"))
            self._targets[name] = Target(server.http_port, server.metrics_port, channel)
        assert self._targets[name], f"the {name} server did not start: see the first failure"
        return self._targets[name]

    def _server(self, name):
        setup = self._setup
        if name == TRITON:
            return Server.triton(self._repository, *setup.flags)
        return Server(self._repository, *setup.flags, *setup.newer_flags, f"--grpc-transport={name}")
