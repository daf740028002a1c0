import asyncio

import uvloop

from trimaran.wire.links.dialling import accept_in_process, dial
from trimaran.wire.links.local_link import LocalLink
from trimaran.wire.messages import Cancel
from trimaran.wire.security.credentials import Credentials

ONE, TWO, THREE = map(Cancel, (1, 2, 3))


class End:
    """Keeps each delivery, and then None. It runs `react` inside its first."""

    def __init__(self, react=lambda: None):
        self.link, self.heard, self.react = LocalLink(self), [], react

    def receive(self, messages):
        react, self.react = self.react, lambda: None
        react()
        self.heard.append(messages)

    def disconnected(self):
        self.heard.append(None)


def on_a_pair(test):
    async def run():
        near, far = End(), End()
        near.link.join(far.link)
        await test(near, far)

    return lambda: uvloop.run(run())


@on_a_pair
async def test_what_is_sent_in_one_turn_arrives_together_as_the_same_objects(near, far):
    for _ in range(100):
        near.link.send(ONE)
    assert far.heard == []
    await asyncio.sleep(0)
    [delivery] = far.heard
    assert [each is ONE for each in delivery] == [True] * 100


@on_a_pair
async def test_send_now_delivers_at_once_behind_what_waited(near, far):
    near.link.send(ONE)
    near.link.send_now(TWO)
    assert far.heard == [[ONE, TWO]]
    await asyncio.sleep(0)
    assert far.heard == [[ONE, TWO]]


@on_a_pair
async def test_an_answer_never_comes_from_inside_the_send(near, far):
    far.react = lambda: (far.link.send_now(TWO), far.link.flush())
    near.link.send_now(ONE)
    assert near.heard == []
    await asyncio.sleep(0)
    assert near.heard == [[TWO]]


@on_a_pair
async def test_a_peer_is_not_entered_twice(near, far):
    far.react = lambda: (near.link.send_now(TWO), near.link.send(THREE), near.link.flush())
    near.link.send(ONE)
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert far.heard == [[ONE], [TWO, THREE]]


@on_a_pair
async def test_close_delivers_first_and_tells_each_peer_once(near, far):
    near.link.send(ONE)
    near.link.close()
    far.link.close()
    near.link.send_now(TWO)
    assert (near.link.is_open, far.link.is_open, near.heard) == (False, False, [])
    await asyncio.sleep(0)
    assert (near.heard, far.heard) == ([None], [[ONE], None])


@on_a_pair
async def test_abort_drops_what_is_unsent(near, far):
    near.link.send(ONE)
    near.link.abort()
    await asyncio.sleep(0)
    assert (near.heard, far.heard) == ([None], [None])


@on_a_pair
async def test_a_peers_fault_closes_the_link_and_spares_the_sender(near, far):
    far.react = lambda: 1 / 0
    near.link.send_now(ONE)
    await asyncio.sleep(0)
    assert (near.heard, far.heard) == ([None], [None])


def test_an_address_of_this_process_is_dialled_with_no_socket(tmp_path):
    async def run():
        near, far, address = End(), End(), f"unix:{tmp_path}/nobody-listens"
        accept_in_process(address, lambda: far.link)
        (await dial(address, Credentials(), near)).send_now(ONE)
        far.link.send_now(TWO)
        return far.heard, near.heard

    assert uvloop.run(run()) == ([[ONE]], [[TWO]])
