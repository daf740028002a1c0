"""How many CPUs and how much memory this process may really use. In a container, `os.cpu_count()` gives the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    return math.ceil(min(len(os.sched_getaffinity(0)), quota_cpus()))


def usable_memory_bytes() -> int:
    """The machine's, or the tightest limit on the process's cgroup or an ancestor."""
    sizes_bytes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        folders = cgroup_dirs(Path("/proc/self"), "memory")
        files = (folder / name for folder in folders for name in ("memory.max", "memory.limit_in_bytes"))
        limits = (file.read_text().strip() for file in files if file.exists())
        sizes_bytes += [int(limit) for limit in limits if limit != "max"]
    return min(sizes_bytes)


def quota_cpus(proc_dir: Path = Path("/proc/self")) -> float:
    """The tightest CPU quota on the process's cgroup or an ancestor, or infinity."""
    try:
        return min(map(_quota_cpus_of, cgroup_dirs(proc_dir, "cpu")), default=math.inf)
    except OSError:
        return math.inf


def cgroup_dirs(proc_dir: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and its visible ancestors, in each hierarchy that may hold the controller."""
    groups = {}  # by file system type
    for line in (proc_dir / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = Path(path)

    for line in (proc_dir / "mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        mount_root, mount_point, file_system = fields[3], fields[4], fields[-3]
        if group := groups.get(file_system):
            # A container often sees only its own subtree, mounted as the root.
            inside = group.relative_to(mount_root) if group.is_relative_to(mount_root) else Path()
            yield from (mount_point / level for level in (inside, *inside.parents))


def _quota_cpus_of(cgroup_dir: Path) -> float:
    for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(FileNotFoundError):
            quota_us, period_us = " ".join((cgroup_dir / name).read_text() for name in file_names).split()
            return math.inf if quota_us in ("max", "-1") else int(quota_us) / int(period_us)
    return math.inf
