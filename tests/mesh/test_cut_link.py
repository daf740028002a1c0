"""A worker's link whose packets stop, in a network namespace of the test's own. Run as a script, it is that test."""

import asyncio
import fcntl
import socket
import struct
import subprocess
import sys

import pytest
import uvloop

from tests.mesh.test_links import HELLO, OURS, listening
from tests.support.server import TIMEOUT_S
from trimaran.wire.links import blocking_link, link

pytestmark = pytest.mark.slow

_SET_INTERFACE_FLAGS = 0x8914
_IN_OWN_NETWORK = ["unshare", "--map-root-user", "--net"]


def set_loopback(is_up):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", is_up))


async def cut():
    link.HEARTBEAT_S, blocking_link.HEARTBEAT_S = 0.25, 1
    set_loopback(True)
    async with listening() as (address, admitted):
        worker = await asyncio.to_thread(blocking_link.BlockingLink, address, OURS, HELLO)
        worker.expect_heartbeats(lambda: None)
        [scheduler] = admitted
        scheduler.link.keep_alive(peer_beats=False)
        assert await scheduler.heard.get() == await asyncio.to_thread(worker.receive) == HELLO
        set_loopback(False)
        assert await asyncio.to_thread(worker.receive) is None
        assert await scheduler.heard.get() is None
        assert scheduler.link._silent_beats > link.MISSED_HEARTBEATS


def test_both_ends_notice():
    if subprocess.run([*_IN_OWN_NETWORK, "true"], check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    subprocess.run([*_IN_OWN_NETWORK, sys.executable, "-m", "tests.mesh.test_cut_link"], check=True, timeout=TIMEOUT_S)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    uvloop.run(cut())
