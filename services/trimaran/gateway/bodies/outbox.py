"""Large answers that their clients have not read yet. They count against --request-memory-limit."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from trimaran.model.errors import unavailable
from trimaran.model.tensor import Payload
from trimaran.wire.request_memory import FAIR_SHARE, RequestMemory

# A smaller answer is never refused, and is encoded and sent at once.
LARGE_ANSWER_BYTES = 256 * 1024
STALL_S = 5


class AnswerMemory:
    """Unread answers get one share of `RequestMemory`. When that runs short, stalled clients are cut off."""

    def __init__(self, request_memory: RequestMemory) -> None:
        self.held_bytes = 0
        self._request_memory = request_memory
        self._taken_bytes = 0  # of the request memory; capped, so that one huge answer cannot block every request
        self._outboxes: set[Outbox] = set()
        self._ticking: asyncio.TimerHandle | None = None

    def require(self, size_bytes: int, own_bytes: int = 0) -> None:
        """Raises ServingError unless an answer that holds `own_bytes` may hold this much more. Alone, it may."""
        if own_bytes + size_bytes < LARGE_ANSWER_BYTES or self._fits(size_bytes, own_bytes):
            return
        self._drop_stalled()
        if not self._fits(size_bytes, own_bytes):
            raise unavailable(
                f"there is no room for an answer of {own_bytes + size_bytes} bytes or more: answers that clients have "
                f"not read yet have their share of the {self._request_memory.limit_bytes} bytes for open requests; "
                "retry shortly, or raise --request-memory-limit"
            )

    def change(self, by_bytes: int) -> None:
        request_memory = self._request_memory
        self.held_bytes += by_bytes
        taken_bytes = min(self.held_bytes, int(request_memory.limit_bytes * FAIR_SHARE))
        request_memory.free_bytes += self._taken_bytes - taken_bytes
        self._taken_bytes = taken_bytes

    def watch(self, outbox: "Outbox") -> None:
        self._outboxes.add(outbox)
        if self._ticking is None:
            self._ticking = asyncio.get_running_loop().call_later(1, self.tick)

    def forget(self, outbox: "Outbox") -> None:
        self._outboxes.discard(outbox)

    def tick(self) -> None:
        """A second has passed."""
        for outbox in self._outboxes:
            outbox.tick()
        if self._request_memory.has_refused:
            self._request_memory.has_refused = False
            self._drop_stalled()
        self._ticking = asyncio.get_running_loop().call_later(1, self.tick) if self._outboxes else None

    def _fits(self, size_bytes: int, own_bytes: int) -> bool:
        left_bytes = self._request_memory.free_bytes + self._taken_bytes  # by the requests
        is_alone = self.held_bytes - own_bytes < LARGE_ANSWER_BYTES
        return is_alone or self.held_bytes + size_bytes <= left_bytes * FAIR_SHARE

    def _drop_stalled(self) -> None:
        for outbox in [each for each in self._outboxes if each.stalled_s > STALL_S]:
            outbox.drop()


class Outbox:
    """The pieces that wait for one client. They leave in slices, uncopied, and each counts until all of it has left."""

    __slots__ = ("_drop", "_held_bytes", "_memory", "_pieces", "_spent_bytes", "_start", "left_bytes", "stalled_s")

    def __init__(self, memory: AnswerMemory, drop: Callable[[], None]) -> None:
        """`drop` cuts the client off."""
        self.left_bytes = 0  # to be taken
        self.stalled_s = 0
        self._memory = memory
        self._drop = drop
        self._pieces: deque[memoryview] = deque()
        self._start = 0  # in the first piece
        self._held_bytes = self._spent_bytes = 0  # the second, of pieces that have been taken to their end
        memory.watch(self)

    def add(self, pieces: Iterable[Payload]) -> None:
        views = [memoryview(piece) for piece in pieces if len(piece)]
        size_bytes = sum(map(len, views))
        self._pieces += views
        self.left_bytes += size_bytes
        self._held_bytes += size_bytes
        self._memory.change(size_bytes)

    def take(self, max_bytes: int) -> list[memoryview]:
        """Only once what was taken before has all but left, since this is the sign that the client reads."""
        self._memory.change(-self._spent_bytes)
        self._held_bytes -= self._spent_bytes
        self.stalled_s = self._spent_bytes = 0
        taken, pieces = [], self._pieces
        while pieces and max_bytes:
            taken.append(part := pieces[0][self._start : self._start + max_bytes])
            max_bytes -= len(part)
            self.left_bytes -= len(part)
            self._start += len(part)
            if self._start == len(pieces[0]):
                self._start = 0
                self._spent_bytes += len(pieces.popleft())
        return taken

    def tick(self) -> None:
        if self._held_bytes:
            self.stalled_s += 1

    def drop(self) -> None:
        self.close()
        self._drop()

    def close(self) -> None:
        self._memory.forget(self)
        self._memory.change(-self._held_bytes)
        self._pieces.clear()
        self.left_bytes = self._held_bytes = self._spent_bytes = self._start = 0
