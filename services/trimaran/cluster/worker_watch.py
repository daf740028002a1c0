"""Waits for a worker's process to end, under any launcher, and says why it did."""

import asyncio
import signal
from collections import deque
from contextlib import suppress
from pathlib import Path

from trimaran.host.freezes import CHECK_INTERVAL_S, FROZEN, FreezeDetector
from trimaran.host.processes import ProcessHandle, describe_exit

_VMSTAT = Path("/proc/vmstat")


class WorkerWatch:
    def __init__(self, process: ProcessHandle) -> None:
        self._process = process
        self._freeze = FreezeDetector(process.pid)
        self._was_frozen = False
        # At the last few checks, since a large process takes a while to go after it has been counted.
        self._oom_kills: deque[int] = deque(maxlen=3)

    async def until_exit(self) -> None:
        """Kills it if it stays frozen, and whatever it leaves running."""
        self._check()
        try:
            await self._process.wait()
        finally:
            self._timer.cancel()
        self._process.kill_group()

    def describe(self, exit_code: int | None) -> str:
        if self._was_frozen:
            return FROZEN
        if exit_code in (None, -signal.SIGKILL) and _count_oom_kills() > self._oom_kills[0]:
            return f"{describe_exit(exit_code)}, probably because memory ran out"
        return describe_exit(exit_code)

    def _check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_INTERVAL_S, self._check)
        self._oom_kills.append(_count_oom_kills())
        if self._freeze.stays_frozen():
            self._was_frozen = True
            self._process.kill()


def _count_oom_kills() -> int:
    """On the whole machine: the kernel does not say whom it chose."""
    with suppress(OSError, IndexError):
        return int(_VMSTAT.read_bytes().partition(b"\noom_kill ")[2].split(maxsplit=1)[0])
    return 0
