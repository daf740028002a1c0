"""A timer finer than the event loop's, whose whole milliseconds would be added to every latency of an open loop."""

import asyncio
import ctypes
import os
import struct
import time
from collections.abc import Callable

_LIBC = ctypes.CDLL(None, use_errno=True)
_TFD_TIMER_ABSTIME = 1
_ITIMERSPEC = struct.Struct("llll")  # the interval and the time, each in seconds and nanoseconds


class Alarm:
    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._descriptor = _LIBC.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        asyncio.get_running_loop().add_reader(self._descriptor, self._expired)

    def set(self, monotonic_s: float) -> None:
        """Replaces the time set before."""
        setting = _ITIMERSPEC.pack(0, 0, *divmod(int(monotonic_s * 1e9) + 1, 10**9))
        _LIBC.timerfd_settime(self._descriptor, _TFD_TIMER_ABSTIME, setting, None)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    def _expired(self) -> None:
        try:
            os.read(self._descriptor, 8)
        except BlockingIOError:
            return  # it has been set again since
        self._ring()
