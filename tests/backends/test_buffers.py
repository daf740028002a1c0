import numpy as np

from trimaran.backends.buffers import Buffers
from trimaran.model.tensor import BULK_BYTES


def join(buffers, *marks):
    return np.frombuffer(buffers.join([np.full(BULK_BYTES, mark, np.uint8) for mark in marks]), np.uint8)


def test_a_buffer_is_used_again_and_shows_nothing_of_its_last_batch():
    buffers = Buffers()
    address = join(buffers, 1, 2, 3).ctypes.data
    other = np.empty(3 * BULK_BYTES, np.uint8)  # which would take its place, had it been freed
    again = join(buffers, 4, 5)
    assert again.ctypes.data == address != other.ctypes.data
    assert again.tolist() == [4] * BULK_BYTES + [5] * BULK_BYTES


def test_a_buffer_is_not_written_while_any_view_of_it_lives():
    buffers = Buffers()
    kept = [join(buffers, mark, mark).view(np.int8).reshape(2, -1)[1] for mark in range(40)]
    assert [set(view) for view in kept] == [{mark} for mark in range(40)]
