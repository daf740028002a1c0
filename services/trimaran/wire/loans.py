"""On one machine, a payload that lies in a `Block` crosses a link as a loan: a few numbers that say where it is.

The lender holds the payload until the loan is returned, so its block is not written meanwhile. A scheduler maps the
block read-only, lends it on, and returns it when it drops the payload. A worker copies it out and returns it at once,
so a model's arrays are its own. What is on loan when a link closes is spoiled, all the way back to its gateway.
"""

import logging
import mmap
import os
import socket
import struct
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from msgspec import Struct

from trimaran.model.tensor import Array
from trimaran.wire.blocks import Block, Lease, address_of

_LOAN = struct.Struct("<5Q")  # its number; the block's descriptor and inode; the payload's start and size
LOAN_BYTES = _LOAN.size
_CREDENTIALS = struct.Struct("3i")
# Beside the work on a larger block, mapping it again costs nothing.
_MOST_KEPT_BLOCKS, _LARGEST_KEPT_BYTES = 16, 4 * 1024 * 1024

logger = logging.getLogger(__name__)
_failed_lenders: deque[str] = deque(maxlen=256)  # their next links carry bytes, or each would fail in turn


class Note(Struct, gc=False, omit_defaults=True):
    """From a borrower to its lender. It waits for the next frame, so it wakes nobody. The first invites loans."""

    returned: int = 0
    is_spoiled: bool = False


class Loans:
    """One end of a link."""

    def __init__(self, *, copies: bool = False) -> None:
        self.notes: deque[Note] = deque()  # to be sent; any thread may add one
        self._copies = copies
        self._is_invited = False
        self._numbers = count(1)
        self._lent: dict[int, Lease] = {}
        self._peer_descriptors = ""
        self._mapped: WeakValueDictionary[int, Block] = WeakValueDictionary()  # by inode
        self._kept: deque[Block] = deque(maxlen=_MOST_KEPT_BLOCKS)  # mapped between loans

    def invite(self, connection: socket.socket) -> None:
        """Asks the peer of a Unix socket for loans, if the kernel lets this process open that one's files."""
        with suppress(OSError):
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            descriptors = f"/proc/{_CREDENTIALS.unpack(credentials)[0]}/fd"
            Path(descriptors, "2").stat()
            if descriptors not in _failed_lenders:
                self._peer_descriptors = descriptors
                self.notes.append(Note())

    def hear(self, note: Note) -> None:
        self._is_invited = True
        if (lease := self._lent.pop(note.returned, None)) is not None:
            lease.block.is_spoiled |= note.is_spoiled

    def lend(self, payload: Array) -> bytes | None:
        """None if the payload must travel itself."""
        lease = getattr(payload.base, "obj", None)
        if not (self._is_invited and isinstance(lease, Lease)):
            return None
        self._lent[number := next(self._numbers)] = lease
        start = address_of(payload) - lease.block.address
        return _LOAN.pack(number, lease.block.descriptor, lease.block.inode, start, len(payload))

    def borrow(self, loan: memoryview) -> Array:
        """Raises OSError, and the link must close then. The usual cause is that the lender has died."""
        try:
            return self._borrow(loan)
        except OSError as error:
            logger.warning("closing a link, since the memory that its peer has lent cannot be opened: %s", error)
            _failed_lenders.append(self._peer_descriptors)
            raise

    def _borrow(self, loan: memoryview) -> Array:
        number, lenders_descriptor, inode, start, size_bytes = _LOAN.unpack(loan)
        if self._copies:
            payload = _read(self._open(lenders_descriptor, inode), start, size_bytes)
            self.notes.append(Note(number))
            return payload
        if (block := self._mapped.get(inode)) is None:
            block = self._mapped[inode] = Block.map(self._open(lenders_descriptor, inode), mmap.ACCESS_READ)
            if len(block) <= _LARGEST_KEPT_BYTES:
                self._kept.append(block)
        view = Lease.view_of(block, partial(self._give_back, number, block))
        return np.frombuffer(view, np.uint8, size_bytes, start)

    def tidy(self) -> None:
        """Call it now and then, or blocks that the lender has dropped stay in memory."""
        self._kept.clear()

    def close(self) -> None:
        self.tidy()
        for lease in self._lent.values():
            lease.block.is_spoiled = True
        self._lent.clear()

    def _give_back(self, number: int, block: Block) -> None:
        self.notes.append(Note(number, block.is_spoiled))

    def _open(self, lenders_descriptor: int, inode: int) -> int:
        if self._peer_descriptors:
            descriptor = os.open(f"{self._peer_descriptors}/{lenders_descriptor}", os.O_RDONLY | os.O_NONBLOCK)
            if os.fstat(descriptor).st_ino == inode:
                return descriptor
            os.close(descriptor)
        raise ConnectionResetError("the peer does not have the block that it lent")


def _read(descriptor: int, start: int, size_bytes: int) -> Array:
    """Closes the descriptor. A mapping would count as the model's memory."""
    try:
        payload = np.empty(size_bytes, np.uint8)
        if os.preadv(descriptor, [payload.data], start) != size_bytes:
            raise ConnectionResetError("the peer lent more than its block holds")
        return payload
    finally:
        os.close(descriptor)
