"""Ends a worker whose batch outlasts `execution_timeout_ms`. It needs neither the GIL, a scheduler nor control."""

import faulthandler
import signal

# The scheduler's own timer fires first, so that the requests are told the true cause.
_SLACK_S = 0.1


class TimeLimit:
    """A context for each batch. When the time is up, every thread's stack goes to the log, and SIGALRM kills."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s + _SLACK_S
        faulthandler.register(signal.SIGALRM, file=2, chain=True)

    def __enter__(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._limit_s)

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
