"""A gateway, a scheduler and a worker, as the frames between them."""

import mmap
import os
import socket

import numpy as np
import pytest

from trimaran.model.request import Request
from trimaran.model.tensor import BULK_BYTES, Tensor, to_array
from trimaran.wire import loans
from trimaran.wire.blocks import Block, Lease
from trimaran.wire.frames import FrameReader, FrameWriter
from trimaran.wire.loans import Loans

VALUES = np.random.default_rng(0).bytes(BULK_BYTES)


class End:
    def __init__(self, *, copies=False):
        self.loans = Loans(copies=copies)
        self.writer, self.reader = FrameWriter(self.loans), FrameReader(self.loans)

    def send(self, other, *messages):
        data = b"".join(self.writer.encode(messages))
        self.sent_bytes = len(data)
        other.reader.buffer()[: len(data)] = data
        return other.reader.advance(len(data))


def link(*, copies=False):
    lender, borrower = End(), End(copies=copies)
    one, other = socket.socketpair()
    with one, other:
        borrower.loans.invite(one)
    borrower.send(lender)
    return lender, borrower


@pytest.fixture
def block():
    descriptor = os.memfd_create("test")
    os.write(descriptor, b"head" + VALUES)
    return Block.map(descriptor, mmap.ACCESS_WRITE)


@pytest.fixture
def ended():
    return []


@pytest.fixture
def request_in(ended):
    def make(block):
        view = Lease.view_of(block, lambda: ended.append(True))
        return Request([Tensor("x", "UINT8", (BULK_BYTES,), np.frombuffer(view, np.uint8, BULK_BYTES, 4))], [])

    return make


def test_a_payload_reaches_the_worker_without_crossing_a_link_and_is_its_own(block, request_in, ended):
    (gateway, from_gateway), (to_worker, worker) = link(), link(copies=True)
    (queued,) = gateway.send(from_gateway, request_in(block))
    (running,) = to_worker.send(worker, queued)
    assert gateway.sent_bytes < 100
    assert to_worker.sent_bytes < 100
    array = to_array(running.inputs[0])
    assert array.tobytes() == VALUES
    array[:] = 0
    assert bytes(queued.inputs[0].data) == VALUES
    assert not queued.inputs[0].data.flags.writeable

    del queued
    from_gateway.send(gateway)
    assert not ended, "the worker has not said that it has its copy"
    worker.send(to_worker)
    from_gateway.send(gateway)
    assert ended
    assert not block.is_spoiled
    block[:] = b"\1" * len(block)
    assert not array.any()


def test_a_peer_that_has_not_asked_for_loans_gets_the_bytes(block, request_in, ended):
    gateway, from_gateway = link()
    (queued,) = gateway.send(from_gateway, request_in(block))
    (forwarded,) = (over_tcp := End()).send(End(), queued)
    assert over_tcp.sent_bytes > BULK_BYTES
    assert bytes(forwarded.inputs[0].data) == VALUES


def test_what_a_lost_scheduler_had_is_spoiled(block, request_in, ended):
    gateway, from_gateway = link()
    gateway.send(from_gateway, request_in(block))
    gateway.loans.close()
    assert ended
    assert block.is_spoiled


def test_what_a_lost_worker_had_is_spoiled_and_can_be_replayed(block, request_in, ended):
    (gateway, from_gateway), (to_lost, _), (to_next, worker) = link(), link(copies=True), link(copies=True)
    (queued,) = gateway.send(from_gateway, request_in(block))
    to_lost.writer.encode([queued])
    to_lost.loans.close()
    assert bytes(to_next.send(worker, queued)[0].inputs[0].data) == VALUES
    del queued
    worker.send(to_next)
    from_gateway.send(gateway)
    assert ended
    assert block.is_spoiled


@pytest.mark.parametrize("copies", [False, True])
def test_another_file_is_not_read_and_the_next_link_carries_bytes(block, request_in, copies, monkeypatch):
    monkeypatch.setattr(loans, "_failed_lenders", [])
    lender, borrower = link(copies=copies)
    block.inode += 1
    with pytest.raises(ConnectionResetError):
        lender.send(borrower, request_in(block))
    lender, borrower = link(copies=copies)
    assert bytes(lender.send(borrower, request_in(block))[0].inputs[0].data) == VALUES
    assert lender.sent_bytes > BULK_BYTES
