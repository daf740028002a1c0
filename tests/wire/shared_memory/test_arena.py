"""A range is written again only when nothing can read it any more."""

import gc
import os
import random
from pathlib import Path

import numpy as np
import pytest

from trimaran.model.tensor import BULK_BYTES
from trimaran.wire.shared_memory import arena as arena_module
from trimaran.wire.shared_memory.arena import Arena

SIZE = BULK_BYTES


def open_segments():
    return sum("trimaran-arena" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())


def test_a_range_is_used_again_once_its_last_view_is_gone():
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
            assert held, "an empty arena has room"
        assert arena.size_bytes <= 16 * SIZE
        assert all(room[0] == room[-1] == mark for mark, room in held.items())
        room, held = None, {mark: room for mark, room in held.items() if rng.random() < 0.7}


def test_a_spoiled_segment_is_replaced():
    arena = Arena(SIZE)
    room = arena.take(SIZE)
    room[0], room.obj.segment.is_spoiled = 1, True
    del room
    assert arena.take(SIZE)[0] == 0


def test_the_bound_is_in_bytes_however_many_bodies_there_are():
    arena = Arena(1000 * SIZE)
    rooms = [arena.take(SIZE) for _ in range(1001)]
    assert rooms.index(None) == 1000
    del rooms[:1000:2]
    assert arena.take(2 * SIZE) is None
    rooms.clear()
    assert arena.take(1000 * SIZE) is not None, "neighbours that are free become one"


def test_a_body_may_be_larger_than_the_usual_segment():
    arena = Arena(100 * 2**20)
    assert arena.take(SIZE) is not None
    assert arena.take(90 * 2**20) is not None


def test_memory_that_goes_unused_is_given_back(monkeypatch):
    monkeypatch.setattr(arena_module, "TRIM_INTERVAL_S", 0)
    gc.collect()  # the other tests' segments
    before, arena = open_segments(), Arena(8 * SIZE)
    rooms = [arena.take(SIZE) for _ in range(3)]
    for index in range(3):
        rooms[index][:] = b"x" * SIZE
    del rooms[1:]
    for _ in range(3):
        arena.trim()
    assert os.fstat(rooms[0].obj.segment.descriptor).st_blocks * 512 == SIZE
    assert rooms.pop() == b"x" * SIZE
    arena.trim()
    arena.trim()
    assert (arena.size_bytes, open_segments()) == (0, before)
