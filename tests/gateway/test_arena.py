"""A block is written again only when nothing can read it any more."""

import asyncio
import gc
import os
import random
from pathlib import Path

import numpy as np
import pytest

from trimaran.gateway.arena import LEAST_SHARED_BYTES, Arena
from trimaran.gateway.grpc.framing import PREFIX, MessageReader

SIZE = LEAST_SHARED_BYTES


@pytest.fixture(autouse=True)
def running_loop(monkeypatch):
    loop = asyncio.new_event_loop()
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    yield
    loop.close()


def open_blocks():
    return sum("trimaran-arena" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())


def test_a_block_is_used_again_once_its_last_view_is_gone():
    arena = Arena(SIZE)
    room = arena.take(SIZE)
    room[-4:] = b"last"
    tensor = np.frombuffer(room[8:], np.uint8)[-4:]
    del room
    assert arena.take(SIZE) is None
    del tensor
    assert arena.take(SIZE)[-4:] == b"last"


@pytest.mark.parametrize("size_bytes", [0, SIZE - 1, 4 * SIZE + 1])
def test_a_body_that_is_small_or_too_large_gets_no_room(size_bytes):
    assert Arena(4 * SIZE).take(size_bytes) is None


def test_rooms_never_overlap_and_stay_within_the_bound():
    arena, rng, held = Arena(16 * SIZE), random.Random(0), {}
    for mark in range(1, 250):
        size_bytes = rng.randrange(SIZE, 6 * SIZE)
        if (room := arena.take(size_bytes)) is not None:
            room[:] = bytes([mark]) * size_bytes
            held[mark] = room
        else:
            assert held, "free blocks of other sizes make way"
        assert arena.held_bytes <= 16 * SIZE
        assert all(room[0] == room[-1] == mark for mark, room in held.items())
        room, held = None, {mark: room for mark, room in held.items() if rng.random() < 0.7}


def test_a_spoiled_block_is_replaced():
    arena = Arena(SIZE)
    room = arena.take(SIZE)
    room[0], room.obj.block.is_spoiled = 1, True
    del room
    assert arena.take(SIZE)[0] == 0


def test_blocks_that_go_unused_are_closed():
    gc.collect()  # the other tests' blocks
    before, arena = open_blocks(), Arena(8 * SIZE)
    rooms = [arena.take(SIZE) for _ in range(3)]
    assert open_blocks() > before
    rooms.clear()
    for _ in range(3):
        arena.trim()
        arena.take(SIZE)
    assert arena.held_bytes == SIZE
    arena.trim()
    arena.trim()
    assert (arena.held_bytes, open_blocks()) == (0, before)


@pytest.mark.parametrize("seed", range(20))
def test_grpc_messages_are_the_same_in_the_arena_however_they_are_cut(seed):
    rng = random.Random(seed)
    messages = [rng.randbytes(SIZE + 1), *(rng.randbytes(rng.choice([0, 9, SIZE, 2 * SIZE + 5])) for _ in range(6))]
    stream = b"".join(PREFIX.pack(0, len(message)) + message for message in messages)
    reader, found, start = MessageReader(4 * SIZE, Arena(6 * SIZE)), [], 0
    while start < len(stream):
        end = start + (rng.choice([1, 700, 16384, SIZE + 9]) if start else 100)
        is_paused = start and end < len(stream) and rng.random() < 0.3
        reader.feed(stream[start:end])
        while not is_paused and (message := reader.next_message()):
            found.append(message[1])
        start = end
    assert found == messages
    assert type(found[0]) is memoryview
    assert not reader.is_midway
