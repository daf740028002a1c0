"""Signals and processes are real. The freezer and the count of the kernel's kills are made-up files."""

import asyncio
import signal
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.support.server import wait_until
from trimaran.cluster import worker_watch
from trimaran.host.freezes import FreezeDetector
from trimaran.host.processes import ProcessHandle


@pytest.fixture
def child():
    with subprocess.Popen(["sleep", "600"]) as child:
        yield child
        child.kill()


def checks(watch, count):
    return [watch.stays_frozen() for _ in range(count)]


@pytest.mark.slow
def test_a_process_must_be_stopped_at_six_looks_in_a_row(child):
    def become(number, status):
        child.send_signal(number)
        wait_until(lambda: psutil.Process(child.pid).status() == status)

    watch = FreezeDetector(child.pid)
    become(signal.SIGSTOP, psutil.STATUS_STOPPED)
    assert not any(checks(watch, 5))
    become(signal.SIGCONT, psutil.STATUS_SLEEPING)
    assert not any(checks(watch, 9))
    become(signal.SIGSTOP, psutil.STATUS_STOPPED)
    assert checks(watch, 6) == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("hierarchy", "file_system", "file", "text", "is_frozen"),
    [
        ("0:", "cgroup2", "cgroup.events", "populated 1\nfrozen 1\n", True),
        ("0:", "cgroup2", "cgroup.events", "populated 1\nfrozen 0\n", False),
        ("7:freezer", "cgroup", "freezer.state", "FROZEN\n", True),
        ("7:freezer", "cgroup", "freezer.state", "THAWED\n", False),
    ],
)
def test_a_frozen_cgroup_counts(tmp_path, hierarchy, file_system, file, text, is_frozen):
    files = {
        "self/cgroup": f"{hierarchy}:/\n",
        "7/cgroup": f"{hierarchy}:/cold\n",
        "7/stat": "7 (a) T (name) S 1",
        "7/mountinfo": f"30 1 0:26 / {tmp_path}/mount rw - {file_system} cgroup rw\n",
        f"mount/cold/{file}": text,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert checks(FreezeDetector(7, tmp_path), 6)[-1] == is_frozen


@pytest.mark.slow
@pytest.mark.parametrize(("kills", "hint"), [(4, ""), (5, ", probably because memory ran out")])
def test_a_kill_is_put_down_to_memory_if_the_kernel_counted_one(tmp_path, monkeypatch, child, kills, hint):
    async def run():
        with closing(ProcessHandle(child.pid)) as process:
            exiting = asyncio.create_task(worker_watch.watch_worker(process, child))
            await asyncio.sleep(0)
            vmstat.write_text(f"pgfault 9\noom_kill {kills}\nunevictable 1\n")
            child.kill()
            return await exiting

    vmstat = tmp_path / "vmstat"
    vmstat.write_text("pgfault 9\noom_kill 4\nunevictable 1\n")
    monkeypatch.setattr(worker_watch, "_VMSTAT", vmstat)
    assert asyncio.run(run()) == f"was killed by SIGKILL{hint}"
