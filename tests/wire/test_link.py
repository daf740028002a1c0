import asyncio
import socket

import uvloop

from tests.support.server import PATIENCE_S
from trimaran.wire.frames import FrameReader
from trimaran.wire.link import FRAME_MESSAGES, Link
from trimaran.wire.messages import Cancel


class SilentPeer:
    def disconnected(self):
        pass


def test_a_burst_leaves_in_full_frames_and_the_rest_at_the_end_of_the_turn():
    ours, theirs = socket.socketpair()
    theirs.settimeout(PATIENCE_S)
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
