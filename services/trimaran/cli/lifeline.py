"""Makes sure that no process outlives the server, however it ends.

The process that the user started stays behind as a guard, and its child does the work in a session of its own. Each
adopts the orphans below it and kills them all when the other goes, so a kill -9 of either leaves nothing running.
"""

import ctypes
import logging
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_CHILD_SUBREAPER = 36


def run_guarded(work: Callable[[int], int], clean_up: Callable[[], None], handed_over: Iterable[int]) -> int:
    """Returns the exit status of `work`, which gets the lifeline: a byte for each stop signal, then end of file.

    The descriptors that are `handed_over` stay open only in the child.
    """
    lifeline, guard_end = os.pipe()
    _adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until each side has its handlers
    child = os.fork()
    if child == 0:
        status = 1
        try:
            os.close(guard_end)
            os.setsid()
            _adopt_orphans()
            status = work(lifeline)
        except BaseException:
            logger.exception("the supervisor failed")
        finally:
            _kill_descendants()
            clean_up()
            os._exit(status)

    for descriptor in handed_over:
        os.close(descriptor)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: os.write(guard_end, bytes([received])))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while (ended := os.wait())[0] != child:
        pass
    _kill_descendants()
    clean_up()
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_descendants() -> None:
    """A child's own children become ours as it dies, so this also catches those that were forked meanwhile."""
    while children := psutil.Process().children():
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, 0)
