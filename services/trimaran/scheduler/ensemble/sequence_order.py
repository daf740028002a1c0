"""The requests of one sequence reach an ensemble's stateful steps in the order they came, however the others go."""

from collections import deque
from collections.abc import Callable, Hashable


class Position:
    """One request's position in its sequence."""

    __slots__ = ("after", "before", "blocked_ns", "called", "proceed", "sequence")

    def __init__(self, sequence: Hashable, before: "Position | None", proceed: Callable[[], None]) -> None:
        self.sequence = sequence
        self.proceed = proceed
        self.before = before  # the last earlier request that has not ended
        self.after: Position | None = None
        self.called: set[Hashable] = set()  # steps
        self.blocked_ns: dict[Hashable, int] = {}  # by step: when it was first ready, but had to wait for `before`

    def may_call(self, step: Hashable) -> bool:
        return self.before is None or step in self.before.called


class SequenceOrder:
    """An ensemble keeps it across reloads."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Position] = {}
        self._due: deque[Position] = deque()
        self._is_waking = False

    def enter(self, sequence: Hashable, proceed: Callable[[], None]) -> Position:
        """`proceed` is called whenever the request may call more steps than it could."""
        position = self._last[sequence] = Position(sequence, self._last.get(sequence), proceed)
        if position.before:
            position.before.after = position
        return position

    def called(self, position: Position, step: Hashable) -> None:
        position.called.add(step)
        self._wake(position.after)

    def leave(self, position: Position) -> None:
        before, after, position.before, position.after = position.before, position.after, None, None
        if before:
            before.after = after
        if after:
            after.before = before
        elif before:
            self._last[position.sequence] = before
        else:
            del self._last[position.sequence]
        self._wake(after)

    def _wake(self, position: Position | None) -> None:
        """One that proceeds wakes the next, and a long line of them must not recurse."""
        if position is None:
            return
        self._due.append(position)
        if not self._is_waking:
            self._is_waking = True
            try:
                while self._due:
                    self._due.popleft().proceed()
            finally:
                self._is_waking = False
