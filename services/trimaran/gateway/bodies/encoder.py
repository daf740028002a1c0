"""Encodes, classifies and compresses large answers beside the event loop.

The work is a generator. Each turn of it is handed out by the loop, so answers take turns with each other, and the
loop has the GIL to itself between them. A step must be short, or release the GIL.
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
_TURN_S = 0.002

_threads = ThreadPoolExecutor(2, "encoder")  # one long sort does not hold up the other answers


@dataclass(slots=True)
class _Job:
    steps: Steps
    then: Callable[[list[Payload]], None]
    failed: Callable[[Exception], None]
    held_bytes: int
    pieces: list[Payload] = field(default_factory=list)


class Encoder:
    """One client's answers, in order. It is true while it has any, and even a small one must then join them."""

    def __init__(self, memory: AnswerMemory) -> None:
        self._memory = memory
        self._jobs: deque[_Job] = deque()
        self._turn: asyncio.Future[tuple[list[Payload], bool]] | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def add(
        self, size_bytes: int, steps: Steps, then: Callable[[list[Payload]], None], failed: Callable[[Exception], None]
    ) -> None:
        """`then` or `failed` follows, on the loop. The caller has required room for the `size_bytes` of outputs."""
        self._memory.change(size_bytes)
        self._jobs.append(_Job(steps, then, failed, size_bytes))
        self._go_on()

    def close(self) -> None:
        """Nothing follows for the answers that it has."""
        if turn := self._turn:
            self._turn = None
            turn.cancel()
        while self._jobs:
            self._end_first()

    def _go_on(self) -> None:
        if self._jobs and self._turn is None:
            self._turn = asyncio.get_running_loop().run_in_executor(_threads, _take_turn, self._jobs[0].steps)
            self._turn.add_done_callback(self._turn_ended)

    def _turn_ended(self, turn: asyncio.Future[tuple[list[Payload], bool]]) -> None:
        if turn is not self._turn:
            return
        job, self._turn = self._jobs[0], None
        try:
            pieces, is_done = turn.result()
            job.pieces += pieces
            new_bytes = sum([len(piece) for piece in pieces if type(piece) is bytes])  # the others are outputs
            if new_bytes:
                self._memory.require(new_bytes, job.held_bytes)
            if not self._jobs:  # making room has dropped this very client
                return
            self._memory.change(new_bytes)
            job.held_bytes += new_bytes
            if is_done:
                self._end_first()
                job.then(job.pieces)
        except Exception as error:
            del turn  # it holds the error, whose traceback holds this frame
            if self._jobs and self._jobs[0] is job:
                self._end_first()
            job.failed(error)
        self._go_on()

    def _end_first(self) -> None:
        self._memory.change(-self._jobs.popleft().held_bytes)


def _take_turn(steps: Steps) -> tuple[list[Payload], bool]:
    """The pieces, and whether they are the last."""
    pieces, end_s = [], monotonic() + _TURN_S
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
