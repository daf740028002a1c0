"""Drives a launcher from commands on standard input, and reports exits on a pipe."""

import asyncio
import json
import os
import sys
from pathlib import Path

import uvloop

from trimaran.cluster.process_launcher import ProcessLauncher
from trimaran.cluster.ray_launcher import RayLauncher


async def main(kind, run_dir, report_fd):
    def report(*message):
        os.write(int(report_fd), json.dumps(message).encode() + b"\n")

    launcher = {"process": ProcessLauncher, "ray": RayLauncher}[kind](Path(run_dir), entry="tests.cluster.stand_in")
    await launcher.connect(report)
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        getattr(launcher, method)(*arguments)


uvloop.run(main(*sys.argv[1:]))
