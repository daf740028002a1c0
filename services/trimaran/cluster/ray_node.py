"""The process that owns the embedded Ray node."""

import os
import secrets
import select
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from trimaran.cluster.processes import describe_exit, record_process
from trimaran.cluster.ray_files import RayFiles

_LOG_TAIL_LINES = 10


def run_head(run_dir: Path) -> None:
    """Run a one-machine Ray cluster until SIGTERM. Exits with status 1 if one of Ray's processes dies.

    Call it on the main thread of a process that has not imported Ray. The cluster never outlives that process.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    files = RayFiles(run_dir)
    shutil.rmtree(files.root, ignore_errors=True)
    files.root.mkdir(mode=0o700)
    files.token.touch(mode=0o600)
    files.token.write_text(secrets.token_hex(32))
    os.mkfifo(files.output_fifo, 0o600)
    # Open for writing too, so that it does not end when the last actor goes.
    output_fd = os.open(files.output_fifo, os.O_RDWR | os.O_NONBLOCK)
    files.configure_environment()
    # Ray sets this to 1 in an actor that lacks it. The actor removes the empty value again.
    os.environ.setdefault("OMP_NUM_THREADS", "")

    from trimaran.cluster.trimmed_ray import TrimmedHead  # noqa: PLC0415 (after the environment is set)

    try:
        head = TrimmedHead(files.root)
        files.address.write_text(head.gcs_address)
        record_process(files.head_record, os.getpid())

        names = {os.pidfd_open(process.pid): name for name, process in head.processes.items()}
        poller = select.poll()
        for fd in (output_fd, *names):
            poller.register(fd, select.POLLIN)
        while not (dead := [names[fd] for fd, _ in poller.poll() if fd in names]):
            _copy_to_stderr(output_fd)
        how = describe_exit(head.processes[dead[0]].wait())
        sys.exit("\n".join([f"Ray's {dead[0]} {how}", *head.logged_errors(dead[0])[-_LOG_TAIL_LINES:]]))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        files.head_record.unlink(missing_ok=True)
        # Ray holds nothing worth saving, and its own shutdown takes seconds.
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _copy_to_stderr(output_fd)


def _copy_to_stderr(fd: int) -> None:
    # With nothing to read or nobody listening, the node carries on.
    with suppress(OSError):
        sys.stderr.buffer.write(os.read(fd, 1 << 20))
        sys.stderr.buffer.flush()
