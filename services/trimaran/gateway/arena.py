"""Shared memory into which large bodies are received, so that their tensors cross links as `wire.loans`."""

import asyncio
import mmap
import os
from collections import deque
from functools import partial

from trimaran.wire.blocks import Block, Lease

# A smaller body crosses a socket sooner than others can open its block.
LEAST_SHARED_BYTES = 128 * 1024
MOST_ARENA_BYTES = 256 * 1024 * 1024
_MOST_BLOCKS = 64  # each takes two descriptors
_TRIM_INTERVAL_S = 5


class Arena:
    def __init__(self, most_bytes: int) -> None:
        self.held_bytes = 0
        self._most_bytes = most_bytes
        self._blocks = 0
        self._free: list[Block] = []  # the one that was used last is at the end, and goes first: it may be cached
        self._unused = 0  # so many of the first have been free since the last `trim`
        self._ended: deque[Block] = deque()
        self._trimming: asyncio.TimerHandle | None = None  # while it has blocks

    def take(self, size_bytes: int) -> memoryview | None:
        """Room for a body, which holds an earlier one's bytes. None if it is small, or there is no room."""
        if not LEAST_SHARED_BYTES <= size_bytes <= self._most_bytes:
            return None
        self._collect()
        step_bytes = 1 << size_bytes.bit_length() - 3  # so that bodies of about the same size can use the same block
        block_bytes = -(-size_bytes // step_bytes) * step_bytes
        block = self._reuse(block_bytes) or self._create(block_bytes)
        return Lease.view_of(block, partial(self._ended.append, block))[:size_bytes] if block else None

    def trim(self) -> None:
        """Frees the blocks that have not been used since the last call."""
        while self._unused:
            self._drop(self._pop(0))
        self._collect()
        self._unused = len(self._free)

    def _keep_trimming(self) -> None:
        self.trim()
        loop = asyncio.get_running_loop()
        self._trimming = loop.call_later(_TRIM_INTERVAL_S, self._keep_trimming) if self._blocks else None

    def _collect(self) -> None:
        while self._ended:
            block = self._ended.popleft()
            if block.is_spoiled:
                self._drop(block)
            else:
                self._free.append(block)

    def _reuse(self, block_bytes: int) -> Block | None:
        for index in reversed(range(len(self._free))):
            if block_bytes <= len(self._free[index]) <= 2 * block_bytes:
                return self._pop(index)
        return None

    def _create(self, block_bytes: int) -> Block | None:
        while self._blocks >= _MOST_BLOCKS or self.held_bytes + block_bytes > self._most_bytes:
            if not self._free:
                return None
            self._drop(self._pop(0))
        try:
            with os.fdopen(os.memfd_create("trimaran-arena"), "r+b", buffering=0) as file:
                file.truncate(block_bytes)
                block = Block.map(os.dup(file.fileno()), mmap.ACCESS_WRITE)
        except OSError:
            return None
        self._blocks += 1
        self.held_bytes += block_bytes
        if self._trimming is None:
            self._keep_trimming()
        return block

    def _pop(self, index: int) -> Block:
        self._unused -= index < self._unused
        return self._free.pop(index)

    def _drop(self, block: Block) -> None:
        self._blocks -= 1
        self.held_bytes -= len(block)
