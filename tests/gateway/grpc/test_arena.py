import random

import pytest

from trimaran.wire.grpc_framing import PREFIX, MessageReader
from trimaran.wire.shared_memory.arena import Arena

SIZE = 128 * 1024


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
