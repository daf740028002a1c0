"""Hosts that are network namespaces on one bridge, with no way out, and cuts between them."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass

OWN_NETWORK = ("unshare", "--map-root-user", "--net")
_INSIDE = "TRIMARAN_CHAOS_NETWORK"
_SUBNET = "192.0.2"  # reserved for examples
_NOBODY = "02:00:00:00:00:00"


def move_to_own_network() -> None:
    """Runs this command again in a new network namespace, unless it is that run. It needs no privilege."""
    if not os.environ.get(_INSIDE):
        os.execvpe(OWN_NETWORK[0], [*OWN_NETWORK, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


@dataclass(frozen=True)
class Host:
    address: str
    prefix: tuple[str, ...]  # runs a command there

    def lose_packets_to(self, other: "Host") -> None:
        """They go to a card that does not exist, so neither end is told."""
        _ip(f"neighbour replace {other.address} lladdr {_NOBODY} dev eth0 nud permanent", prefix=self.prefix)

    def reach(self, other: "Host") -> None:
        _ip(f"neighbour delete {other.address} dev eth0", prefix=self.prefix)


class Network(ExitStack):
    """This process is on the bridge too, and is never cut off."""

    def __init__(self) -> None:
        super().__init__()
        if subprocess.check_output(["ip", "route"]) or "hub" in dict(socket.if_nameindex()).values():
            raise RuntimeError("this network is in use: call move_to_own_network first")
        self._last_number = 1
        _ip("link set lo up", "link add name hub type bridge", f"address add {_SUBNET}.1/24 dev hub", "link set hub up")

    def add_host(self) -> Host:
        self._last_number = number = self._last_number + 1
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # keeps the namespace until its input closes
        keeper = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        keeper.stdout.readline()
        host = Host(f"{_SUBNET}.{number}", ("nsenter", f"--net=/proc/{keeper.pid}/ns/net"))
        port = f"port{number}"
        _ip(f"link add name {port} type veth peer name eth0 netns {keeper.pid}", f"link set {port} master hub up")
        _ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up", prefix=host.prefix)
        return host


def _ip(*commands: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
