"""Shared memory. Each block is a memfd of its own, which the kernel frees with the last process that has it open."""

import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np


def address_of(array: np.ndarray[Any, Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Block(mmap.mmap):
    descriptor = -1
    inode: int
    address: int
    is_spoiled = False  # somebody who is out of reach may still read it, so it is never written again

    @classmethod
    def map(cls, descriptor: int, access: int) -> "Block":
        """The block closes the descriptor. Raises OSError."""
        try:
            block = cls(descriptor, 0, access=access)
        except OSError:
            os.close(descriptor)
            raise
        block.descriptor, block.inode = descriptor, os.fstat(descriptor).st_ino
        block.address = address_of(np.frombuffer(block, np.uint8))
        return block

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


class Lease(np.ndarray[Any, Any]):
    """A block's bytes, for one use. It ends with its last view, on whichever thread drops that."""

    block: Block
    _on_end: Callable[[], None]

    @classmethod
    def view_of(cls, block: Block, on_end: Callable[[], None]) -> memoryview:
        lease = cls(len(block), np.uint8, block)
        lease.block, lease._on_end = block, on_end
        return lease.data

    def __del__(self) -> None:
        self._on_end()
