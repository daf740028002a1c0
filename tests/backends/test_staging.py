import pytest

from tests.support.fake_gpu import fake_cuda
from trimaran import cuda
from trimaran.backends.staging import Staging


@pytest.fixture
def machine():
    with fake_cuda() as machine:
        yield machine


def fits(staging, *sizes_bytes):
    """Whether each piece of one batch is pinned."""
    pieces = [staging.take(size_bytes) for size_bytes in sizes_bytes]
    taken = {number: piece for number, piece in enumerate(pieces) if piece is not None}
    for number, piece in taken.items():
        piece[:] = number
    assert all(piece.tobytes() == bytes([number]) * sizes_bytes[number] for number, piece in taken.items())
    staging.release()
    return [piece is not None for piece in pieces]


def test_it_grows_between_batches_up_to_its_limit(machine):
    staging = Staging(cuda.Device(0), 1000)
    assert fits(staging, 100, 300) == [True, False]
    assert fits(staging, 100, 300) == [True, True]
    assert fits(staging, 2000, 500, 500, 400) == [False, True, False, True]
    assert [len(block) for block in machine.pinned.values()] == [staging.size_bytes] == [1000]


def test_memory_that_cannot_be_pinned_is_asked_for_once(machine, caplog):
    staging = Staging(cuda.Device(0), 1000)
    machine.fault = "OUT_OF_MEMORY"
    assert fits(staging, 100) == fits(staging, 200) == [False]
    assert caplog.text.count("use ordinary memory") == 1
