"""A timer that is exact to microseconds. The event loop's own round to milliseconds, and queue delays are shorter."""

import asyncio
import ctypes
import heapq
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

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
        self._due: list[tuple[int, int, Callable[[], None]]] = []
        self._tiebreaks = count()
        asyncio.get_running_loop().add_reader(self._descriptor, self._ring)

    def call_at(self, due_ns: int, callback: Callable[[], None]) -> None:
        is_first = not self._due or due_ns < self._due[0][0]
        heapq.heappush(self._due, (due_ns, next(self._tiebreaks), callback))
        if is_first:
            self._arm()

    def _arm(self) -> None:
        self._setting[2], self._setting[3] = divmod(min(self._due[0][0], _FURTHEST_NS), 1_000_000_000)
        self._libc.timerfd_settime(self._descriptor, _TFD_TIMER_ABSTIME, self._setting, None)

    def _ring(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._descriptor, 8)
        now_ns = time.monotonic_ns()
        try:
            while self._due and self._due[0][0] <= now_ns:
                heapq.heappop(self._due)[2]()
        finally:
            if self._due:
                self._arm()
