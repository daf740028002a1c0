import asyncio
import socket

import numpy as np
import uvloop

from tests.support.server import TIMEOUT_S
from trimaran.model.request import Response
from trimaran.model.tensor import Tensor
from trimaran.wire.links.frames import FrameReader
from trimaran.wire.links.link import FRAME_MESSAGES, Link
from trimaran.wire.messages import Cancel
from trimaran.wire.shared_memory.arena import Arena


class SilentPeer:
    has_heard = False

    def receive(self, messages):
        self.has_heard = True

    def disconnected(self):
        pass


def test_a_burst_leaves_in_full_frames_and_the_rest_at_the_end_of_the_turn():
    ours, theirs = socket.socketpair()
    theirs.settimeout(TIMEOUT_S)
    reader, burst = FrameReader(), [Cancel(call) for call in range(FRAME_MESSAGES + 2)]

    def received():
        return reader.advance(theirs.recv_into(reader.buffer()))

    async def send():
        _, link = await asyncio.get_running_loop().create_unix_connection(lambda: Link(SilentPeer()), sock=ours)
        for message in burst:
            link.send(message)
        assert received() == burst[:FRAME_MESSAGES]
        assert await asyncio.to_thread(received) == burst[FRAME_MESSAGES:]

    with theirs:
        uvloop.run(send())


def test_large_loans_return_though_their_borrower_has_nothing_to_say():
    """A gateway that refuses large answers sends nothing, and must not make the worker's arena grow meanwhile."""
    size_bytes = 16 * 2**20
    arena = Arena(size_bytes)

    async def lend():
        loop, links = asyncio.get_running_loop(), []
        for end in socket.socketpair():
            links.append((await loop.create_unix_connection(lambda: Link(SilentPeer()), sock=end))[1])
        lender, borrower = links
        borrower.send_now(Cancel(0))  # with its invitation
        async with asyncio.timeout(TIMEOUT_S):
            while not lender.peer.has_heard:
                await asyncio.sleep(0.01)
        data = np.frombuffer(arena.take(size_bytes), np.uint8)
        lender.send_now(Response(1, [Tensor("y", "UINT8", (size_bytes,), data)]))
        del data
        assert not lender.unsent_bytes and arena.take(size_bytes) is None, "it is lent"
        async with asyncio.timeout(TIMEOUT_S):
            while arena.take(size_bytes) is None:
                await asyncio.sleep(0.01)
        lender.close(), borrower.close()

    uvloop.run(lend())
