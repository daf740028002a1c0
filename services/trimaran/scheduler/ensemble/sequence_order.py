"""The requests of one sequence reach an ensemble's stateful steps in the order they came, however the others go."""

from collections import deque
from collections.abc import Callable, Hashable


class Turn:
    """One request's place in its sequence."""

    __slots__ = ("after", "before", "called", "proceed", "sequence")

    def __init__(self, sequence: Hashable, before: "Turn | None", proceed: Callable[[], None]) -> None:
        self.sequence = sequence
        self.proceed = proceed
        self.before = before  # the last earlier request that has not ended
        self.after: Turn | None = None
        self.called: set[Hashable] = set()  # steps

    def may_call(self, step: Hashable) -> bool:
        return self.before is None or step in self.before.called


class SequenceOrder:
    """An ensemble keeps it across reloads."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Turn] = {}
        self._due: deque[Turn] = deque()
        self._is_waking = False

    def enter(self, sequence: Hashable, proceed: Callable[[], None]) -> Turn:
        """`proceed` is called whenever the request may call more steps than it could."""
        turn = self._last[sequence] = Turn(sequence, self._last.get(sequence), proceed)
        if turn.before:
            turn.before.after = turn
        return turn

    def called(self, turn: Turn, step: Hashable) -> None:
        turn.called.add(step)
        self._wake(turn.after)

    def leave(self, turn: Turn) -> None:
        before, after, turn.before, turn.after = turn.before, turn.after, None, None
        if before:
            before.after = after
        if after:
            after.before = before
        elif before:
            self._last[turn.sequence] = before
        else:
            del self._last[turn.sequence]
        self._wake(after)

    def _wake(self, turn: Turn | None) -> None:
        """One that proceeds wakes the next, and a long line of them must not recurse."""
        if turn is None:
            return
        self._due.append(turn)
        if not self._is_waking:
            self._is_waking = True
            try:
                while self._due:
                    self._due.popleft().proceed()
            finally:
                self._is_waking = False
