"""Drives a launcher from commands on standard input, and reports exits on a pipe."""

import asyncio
import json
import os
import sys
from pathlib import Path

import uvloop

from tests.cluster.stand_in.main import run
from trimaran.cluster.process_launcher import ProcessLauncher
from trimaran.cluster.ray_launcher import RayLauncher
from trimaran.model.options import GpuOptions


async def main(kind, run_dir, report_fd):
    def report(*message):
        os.write(int(report_fd), json.dumps(message).encode() + b"\n")

    if kind == "ray":
        launcher = RayLauncher(Path(run_dir), GpuOptions(), main=run)
    else:
        launcher = ProcessLauncher(Path(run_dir), GpuOptions(), module="tests.cluster.stand_in")
    await launcher.connect(report, lambda: None)
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        getattr(launcher, method)(*arguments)


uvloop.run(main(*sys.argv[1:]))
