"""The accounts of unread answers."""

import asyncio

import pytest

from trimaran.gateway.bodies.encoder import Encoder
from trimaran.gateway.bodies.outbox import LARGE_ANSWER_BYTES, STALL_S, AnswerMemory, Outbox
from trimaran.model.errors import ServingError
from trimaran.model.request import Request
from trimaran.wire.request_memory import MemoryShare, RequestMemory

LARGE = LARGE_ANSWER_BYTES


def with_memory(test):
    """It must all have been given back at the end."""

    async def run():
        await test(AnswerMemory(room := RequestMemory(8 * LARGE)), room)
        assert room.free_bytes == room.limit_bytes

    return lambda: asyncio.run(run())


def holding(memory, size_bytes, dropped):
    outbox = Outbox(memory, lambda: dropped.append(outbox))
    outbox.add([bytes(size_bytes)])
    return outbox


@with_memory
async def test_an_answer_that_is_alone_may_have_any_size_and_small_ones_still_pass(memory, room):
    memory.require(100 * LARGE)
    outbox, share = holding(memory, 100 * LARGE, []), MemoryShare(room)
    memory.require(LARGE - 1)
    assert share.acquire(100)
    with pytest.raises(ServingError, match="--request-memory-limit"):
        memory.require(LARGE)
    share.release(100)
    outbox.close()


@with_memory
async def test_only_a_client_that_has_stalled_makes_room_and_only_when_it_is_needed(memory, _):
    dropped = []
    stalled, slow = (holding(memory, 3 * LARGE, dropped) for _ in range(2))
    for _ in range(STALL_S + 1):
        with pytest.raises(ServingError):
            memory.require(LARGE)
        memory.tick()
        slow.take(1)
    assert not dropped
    memory.require(LARGE)
    assert dropped == [stalled]
    slow.close()


@with_memory
async def test_a_refused_request_makes_room_for_its_retry(memory, room):
    dropped, share = [], MemoryShare(room)
    stalled = holding(memory, 6 * LARGE, dropped)
    for _ in range(STALL_S + 1):
        memory.tick()
    assert not share.acquire(2 * LARGE)
    with pytest.raises(ServingError):
        share.raise_unless_exempt(Request([], [], size_bytes=2 * LARGE))
    share.release(2 * LARGE)
    memory.tick()
    assert dropped == [stalled]


@with_memory
async def test_pieces_leave_in_order_and_count_until_they_have_left(memory, _):
    outbox = Outbox(memory, list)
    outbox.add([b"abcde", b"", b"fg", b"hijk"])
    found = [(b"".join(outbox.take(3)), memory.held_bytes) for _ in range(5)]
    assert found == [(b"abc", 11), (b"def", 11), (b"ghi", 6), (b"jk", 4), (b"", 0)]


@with_memory
async def test_an_answer_that_outgrows_the_room_fails_and_the_next_goes_on(memory, _):
    other, encoder, outcomes = holding(memory, LARGE, []), Encoder(memory), asyncio.Queue()
    for steps in (iter([bytes(LARGE)] * 6), iter([b"a", b"", b"b"])):
        encoder.add(LARGE, steps, outcomes.put_nowait, outcomes.put_nowait)
    assert "--request-memory-limit" in (await outcomes.get()).message
    assert await outcomes.get() == [b"a", b"b"]
    other.close()


@with_memory
async def test_work_for_a_client_that_has_gone_stops(memory, _):
    steps, outcomes, encoder = [], [], Encoder(memory)
    encoder.add(LARGE, iter(lambda: steps.append(1) or b"", None), outcomes.append, outcomes.append)
    while not steps:
        await asyncio.sleep(0.01)
    encoder.close()
    while steps:
        steps.clear()
        await asyncio.sleep(0.05)
    assert not outcomes
