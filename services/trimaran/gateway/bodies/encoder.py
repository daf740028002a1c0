"""Encodes, classifies and compresses large answers beside the event loop.

The work is a generator. The loop runs it on a thread one time slice at a time, so answers share the threads, and the
loop has the GIL between slices. A step must be short, or release the GIL.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeAlias

from trimaran.gateway.bodies.outbox import AnswerMemory
from trimaran.model.tensor import Payload

# The pieces of an answer. An empty one only ends a step.
Steps: TypeAlias = Iterator[Payload]

STEP_ELEMENTS = 16 * 1024
_TIME_SLICE_S = 0.002

_threads = ThreadPoolExecutor(2, "encoder")  # one long sort does not hold up the other answers


@dataclass(slots=True)
class _Encoding:
    steps: Steps
    then: Callable[[list[Payload]], None]
    failed: Callable[[Exception], None]
    held_bytes: int
    pieces: list[Payload] = field(default_factory=list)


class Encoder:
    """One client's answers, in order. It is true while it has any, and even a small one must then join them."""

    def __init__(self, memory: AnswerMemory) -> None:
        self._memory = memory
        self._encodings: deque[_Encoding] = deque()
        self._time_slice: asyncio.Future[tuple[list[Payload], bool]] | None = None

    def __len__(self) -> int:
        return len(self._encodings)

    def add(
        self, size_bytes: int, steps: Steps, then: Callable[[list[Payload]], None], failed: Callable[[Exception], None]
    ) -> None:
        """`then` or `failed` follows, on the loop. Call `AnswerMemory.require(size_bytes)` first."""
        self._memory.change(size_bytes)
        self._encodings.append(_Encoding(steps, then, failed, size_bytes))
        self._run_next()

    def close(self) -> None:
        """Nothing follows for the answers that it has."""
        if time_slice := self._time_slice:
            self._time_slice = None
            time_slice.cancel()
        while self._encodings:
            self._end_first()

    def _run_next(self) -> None:
        if self._encodings and self._time_slice is None:
            self._time_slice = asyncio.get_running_loop().run_in_executor(
                _threads, _run_time_slice, self._encodings[0].steps
            )
            self._time_slice.add_done_callback(self._time_slice_ended)

    def _time_slice_ended(self, time_slice: asyncio.Future[tuple[list[Payload], bool]]) -> None:
        if time_slice is not self._time_slice:
            return
        encoding, self._time_slice = self._encodings[0], None
        try:
            pieces, is_done = time_slice.result()
            encoding.pieces += pieces
            new_bytes = sum([len(piece) for piece in pieces if type(piece) is bytes])  # the others are outputs
            if new_bytes:
                self._memory.require(new_bytes, encoding.held_bytes)
            if not self._encodings:  # `require` has dropped this client as a stalled one
                return
            self._memory.change(new_bytes)
            encoding.held_bytes += new_bytes
            if is_done:
                self._end_first()
                encoding.then(encoding.pieces)
        except Exception as error:
            del time_slice  # it holds the error, whose traceback holds this frame
            if self._encodings and self._encodings[0] is encoding:
                self._end_first()
            encoding.failed(error)
        self._run_next()

    def _end_first(self) -> None:
        self._memory.change(-self._encodings.popleft().held_bytes)


def _run_time_slice(steps: Steps) -> tuple[list[Payload], bool]:
    """The pieces, and whether they are the last."""
    pieces, end_s = [], monotonic() + _TIME_SLICE_S
    for piece in steps:
        if len(piece):
            pieces.append(piece)
        if monotonic() > end_s:
            return _joined(pieces), False
    return _joined(pieces), True


def _joined(pieces: list[Payload]) -> list[Payload]:
    """An object for each of many tiny pieces would take more memory than they hold."""
    is_fine = len(pieces) > 16 and sum(map(len, pieces)) < 1024 * len(pieces)
    return [b"".join(pieces)] if is_fine else pieces
