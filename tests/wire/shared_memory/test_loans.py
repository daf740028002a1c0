"""A gateway, a scheduler and a worker, as the frames between them."""

import socket

import numpy as np
import pytest

from trimaran.model.request import Request
from trimaran.model.tensor import BULK_BYTES, Tensor, to_array
from trimaran.wire.links.frames import FrameReader, FrameWriter
from trimaran.wire.shared_memory import loans
from trimaran.wire.shared_memory.arena import Arena
from trimaran.wire.shared_memory.loans import Loans
from trimaran.wire.shared_memory.segments import Lease

VALUES = np.random.default_rng(0).bytes(BULK_BYTES)
ROOM_BYTES = BULK_BYTES + 4096


class End:
    def __init__(self, arena=None):
        self.loans = Loans(arena)
        self.writer, self.reader = FrameWriter(self.loans), FrameReader(self.loans)

    def send(self, other, *messages):
        data = b"".join(self.writer.encode(messages))
        self.sent_bytes = len(data)
        other.reader.buffer()[: len(data)] = data
        return other.reader.advance(len(data))


def link(arena=None):
    """The second end has the arena."""
    ends = End(), End(arena)
    one, other = socket.socketpair()
    with one, other:
        for end in ends:
            end.loans.invite(one)
    ends[0].send(ends[1]), ends[1].send(ends[0])
    return ends


@pytest.fixture
def arena():
    return Arena(ROOM_BYTES)


def carrying(data):
    return Request([Tensor("x", "UINT8", (BULK_BYTES,), data)], [])


def request_in(arena):
    body = arena.take(ROOM_BYTES)
    body[: 4 + BULK_BYTES] = b"head" + VALUES
    return carrying(np.frombuffer(body, np.uint8, BULK_BYTES, 4))


def is_free(arena):
    return arena.take(ROOM_BYTES) is not None


def test_an_input_reaches_the_worker_without_crossing_a_link_and_its_array_is_its_own(arena):
    (gateway, from_gateway), (to_worker, worker) = link(), link()
    (queued,) = gateway.send(from_gateway, request_in(arena))
    (running,) = to_worker.send(worker, queued)
    assert max(gateway.sent_bytes, to_worker.sent_bytes) < 100
    array = to_array(running.inputs[0])
    assert array.tobytes() == VALUES
    array[:] = 0
    assert bytes(queued.inputs[0].data) == VALUES
    assert not running.inputs[0].data.flags.writeable

    del queued
    from_gateway.send(gateway)
    assert not is_free(arena), "the worker may still read it"
    del running
    worker.send(to_worker)
    from_gateway.send(gateway)
    arena.take(ROOM_BYTES)[:] = b"\1" * ROOM_BYTES
    assert not array.any()


def test_an_output_is_copied_once_and_then_lent_all_the_way(arena):
    (gateway, from_gateway), (to_worker, worker) = link(), link(arena)
    output = np.frombuffer(bytearray(VALUES), np.uint8)
    (passing,) = worker.send(to_worker, carrying(output))
    output[:] = 0
    (answer,) = from_gateway.send(gateway, passing)
    assert max(worker.sent_bytes, from_gateway.sent_bytes) < 100
    assert bytes(answer.inputs[0].data) == VALUES

    (second,) = worker.send(to_worker, carrying(output))
    assert worker.sent_bytes > BULK_BYTES, "the arena is full"
    assert not second.inputs[0].data.any()
    assert bytes(answer.inputs[0].data) == VALUES


def test_an_input_that_a_model_passes_on_is_not_copied(arena):
    (gateway, from_gateway), (to_worker, worker) = link(), link(own := Arena(ROOM_BYTES))
    (running,) = to_worker.send(worker, *gateway.send(from_gateway, request_in(arena)))
    (called,) = worker.send(to_worker, running)
    assert (bytes(called.inputs[0].data), own.size_bytes) == (VALUES, 0)
    assert worker.sent_bytes < 100


def test_a_peer_that_has_not_asked_for_loans_gets_the_bytes(arena):
    gateway, from_gateway = link()
    (queued,) = gateway.send(from_gateway, request_in(arena))
    (forwarded,) = (over_tcp := End()).send(End(), queued)
    assert over_tcp.sent_bytes > BULK_BYTES
    assert bytes(forwarded.inputs[0].data) == VALUES


def test_what_a_lost_peer_had_is_never_written_again(arena):
    gateway, from_gateway = link()
    (queued,) = gateway.send(from_gateway, request_in(arena))
    gateway.loans.close()
    arena.take(ROOM_BYTES)[:] = bytes(ROOM_BYTES)
    assert bytes(queued.inputs[0].data) == VALUES


def test_what_a_lost_worker_had_can_be_replayed_and_is_never_written_again(arena):
    (gateway, from_gateway), (to_lost, lost), (to_next, worker) = link(), link(), link()
    (queued,) = gateway.send(from_gateway, request_in(arena))
    (stranded,) = to_lost.send(lost, queued)
    to_lost.loans.close()
    assert bytes(to_next.send(worker, queued)[0].inputs[0].data) == VALUES
    del queued
    worker.send(to_next)
    from_gateway.send(gateway)
    arena.take(ROOM_BYTES)[:] = bytes(ROOM_BYTES)
    assert bytes(stranded.inputs[0].data) == VALUES


def test_another_file_is_not_read_and_the_next_link_carries_bytes(arena, monkeypatch):
    monkeypatch.setattr(loans, "_failed_lenders", [])
    lender, borrower = link()
    request = request_in(arena)
    Lease.under(request.inputs[0].data).segment.inode += 1
    with pytest.raises(ConnectionResetError):
        lender.send(borrower, request)
    lender, borrower = link()
    assert bytes(lender.send(borrower, request)[0].inputs[0].data) == VALUES
    assert lender.sent_bytes > BULK_BYTES
