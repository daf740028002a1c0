"""A timer that is exact to microseconds. The event loop's own round to milliseconds.

That is too coarse for a queue's delay, and for the times at which a load generator sends.
"""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress

_TFD_TIMER_ABSTIME = 1
_FURTHEST_NS = 2**62


class Alarms:
    """Runs callbacks at times on the monotonic clock, from one timerfd."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        self._setting = (ctypes.c_long * 4)()  # struct itimerspec: an interval, then the time
        self._due_ns: dict[Callable[[], None], int] = {}
        self._armed_ns = _FURTHEST_NS
        asyncio.get_running_loop().add_reader(self._descriptor, self._on_alarm)

    def call_at(self, due_ns: int, callback: Callable[[], None]) -> None:
        """This replaces any time that the callback already has, so far-off alarms do not pile up."""
        self._due_ns[callback] = due_ns
        if due_ns < self._armed_ns:
            self._arm(due_ns)

    def cancel(self, callback: Callable[[], None]) -> None:
        self._due_ns.pop(callback, None)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    def _arm(self, due_ns: int) -> None:
        self._armed_ns = due_ns
        self._setting[2], self._setting[3] = divmod(due_ns, 1_000_000_000)
        self._libc.timerfd_settime(self._descriptor, _TFD_TIMER_ABSTIME, self._setting, None)

    def _on_alarm(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._descriptor, 8)
        self._armed_ns = _FURTHEST_NS
        now_ns = time.monotonic_ns()
        try:
            for callback in [callback for callback, due_ns in self._due_ns.items() if due_ns <= now_ns]:
                if self._due_ns.pop(callback, None) is not None:
                    callback()
        finally:
            if (next_ns := min(self._due_ns.values(), default=_FURTHEST_NS)) < self._armed_ns:
                self._arm(next_ns)
