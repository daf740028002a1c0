import math
import os
import subprocess
import sys

import pytest

from trimaran.host.cpus import quota_cpus


def v1(quota_us):
    return {"cpu.cfs_quota_us": f"{quota_us}\n", "cpu.cfs_period_us": "100000\n"}


def v2(quota_us):
    return {"cpu.max": f"{quota_us} 100000\n"}


@pytest.mark.parametrize(
    ("membership", "file_system", "mount_root", "limits", "expected"),
    [
        ("0::/", "cgroup2", "/", {".": v2(150000)}, 1.5),
        ("0::/", "cgroup2", "/", {".": v2("max")}, math.inf),
        ("0::/pod/app", "cgroup2", "/", {"pod": v2(200000), "pod/app": v2("max"), "other": v2(1000)}, 2),
        ("0::/pod/app", "cgroup2", "/", {"pod": v2(400000), "pod/app": v2(50000)}, 0.5),
        ("0::/pod/app", "cgroup2", "/", {}, math.inf),
        ("3:cpu,cpuacct:/pod/app", "cgroup", "/", {".": v1(-1), "pod": v1(300000), "pod/app": v1(-1)}, 3),
        ("3:cpu,cpuacct:/docker/1f/job", "cgroup", "/docker/1f", {".": v1(400000), "job": v1(100000)}, 1),
        ("3:cpu:/", "cgroup", "/docker/1f", {".": v1(400000)}, 4),
        ("3:cpuset:/", "cgroup", "/", {".": v1(400000)}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, file_system, mount_root, limits, expected):
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(f"4:memory:/elsewhere\n{membership}\n")
    (tmp_path / "mountinfo").write_text(
        f"22 1 0:20 / /proc rw - proc proc rw\n30 1 0:26 {mount_root} {mount} rw shared:4 - {file_system} cgroup rw\n"
    )
    for group, files in limits.items():
        (mount / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (mount / group / name).write_text(text)
    assert quota_cpus(tmp_path) == expected


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert quota_cpus(tmp_path) == math.inf


@pytest.mark.slow
def test_affinity_limits_the_count():
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    code = f"{pin}; from trimaran.host.cpus import usable_cpus; print(usable_cpus())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"
