"""One attempt to load one model, and the states that it goes through."""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic


class LoadState(Enum):
    PENDING = auto()  # behind an earlier load or unload of the same model
    READING = auto()  # its files are copied and checked
    LOADING_STEPS = auto()  # of an ensemble
    WAITING_FOR_NODE = auto()
    QUEUED = auto()  # behind other background loads, of which only so many start at once
    STARTING = auto()  # see `ModelUpdate`
    CANCELLING = auto()
    LOADED = auto()
    FAILED = auto()


_S = LoadState
# From each state, those that may follow it.
TRANSITIONS: dict[LoadState, set[LoadState]] = {
    _S.PENDING: {_S.READING, _S.FAILED},
    _S.READING: {_S.LOADING_STEPS, _S.FAILED},
    _S.LOADING_STEPS: {_S.WAITING_FOR_NODE, _S.FAILED},
    _S.WAITING_FOR_NODE: {_S.QUEUED, _S.STARTING, _S.CANCELLING, _S.FAILED},
    _S.QUEUED: {_S.STARTING, _S.CANCELLING, _S.FAILED},
    _S.STARTING: {_S.LOADED, _S.CANCELLING, _S.FAILED},
    _S.CANCELLING: {_S.LOADED, _S.FAILED},  # it may have finished just before it was cancelled
    _S.LOADED: set(),
    _S.FAILED: set(),
}


@dataclass(eq=False)
class Load:
    key: str
    state: LoadState = LoadState.PENDING
    since_s: float = field(default_factory=monotonic)  # when it entered that state
    steps: set[str] = field(default_factory=set)  # of an ensemble
    has_pool: bool = False
    is_background: bool = False  # begun by start-up or a poll, rather than by a call
    task: asyncio.Task[None] | None = None  # runs the states in which it can be cancelled
    cancel_reason: str = ""

    def enter(self, state: LoadState) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"the load of '{self.key}' cannot go from {self.state.name} to {state.name}")
        self.state, self.since_s = state, monotonic()

    def cancel(self, reason: str) -> None:
        """Does nothing in a state that cannot be cancelled."""
        if self.task and LoadState.CANCELLING in TRANSITIONS[self.state]:
            self.enter(LoadState.CANCELLING)
            self.cancel_reason = reason
            self.task.cancel()
