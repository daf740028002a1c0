"""Tells a frozen process from a busy one. The kernel is asked, so a model that holds the GIL is never suspected."""

from contextlib import suppress
from pathlib import Path

from trimaran.host.cpus import cgroup_dirs

CHECK_INTERVAL_S = 2
# Checks are counted, not seconds, so that a pause of the whole machine or container gets no process killed.
_FATAL_CHECKS = 6
FROZEN = f"was frozen for {(_FATAL_CHECKS - 1) * CHECK_INTERVAL_S} s and so was killed"


class FreezeDetector:
    def __init__(self, pid: int, proc: Path = Path("/proc")) -> None:
        self._dir = proc / str(pid)
        self._own_dir = proc / "self"
        self._checks = 0  # in a row that found it frozen

    def stays_frozen(self) -> bool:
        """Call it every CHECK_INTERVAL_S."""
        self._checks = self._checks + 1 if self._is_frozen() else 0
        return self._checks >= _FATAL_CHECKS

    def _is_frozen(self) -> bool:
        """One that a debugger has stopped is in another state, and is left alone."""
        with suppress(OSError):
            if (self._dir / "stat").read_bytes().rpartition(b")")[2].startswith(b" T"):
                return True
            if (self._dir / "cgroup").read_bytes() != (self._own_dir / "cgroup").read_bytes():
                return any(map(_is_frozen_cgroup, cgroup_dirs(self._dir, "freezer")))
        return False


def _is_frozen_cgroup(folder: Path) -> bool:
    for name, line in (("cgroup.events", "frozen 1"), ("freezer.state", "FROZEN")):
        with suppress(OSError):
            return line in (folder / name).read_text().splitlines()
    return False
