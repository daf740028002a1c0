"""Allocator and collector settings for processes on the request path."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1024 * 1024


def keep_freed_memory() -> None:
    """By default glibc hands a large tensor's memory back at once, and the next tensor page-faults all of it in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)


def quieten_collector() -> None:
    """Call after start-up. Requests make no cycles, so frequent collections find nothing and only add latency."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
