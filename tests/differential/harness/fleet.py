"""The servers of one setup: Triton, and Trimaran once for each gRPC transport."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc

from tests.differential.harness.steps import mismatch
from tests.support.server import Server

TRANSPORTS = ("ngh2", "grpcio")
TRITON_RESTARTS = 8  # for each setup
TRITON_RETRIES = 3  # for each case
SHOWN_CHARACTERS = 3000


@dataclass(frozen=True)
class Target:
    """Where a step sends its calls."""

    http_port: int
    metrics_port: int
    channel: grpc.Channel


class Player(ExitStack):
    """Starts its server when a case first needs it, and plays each case once at most."""

    def __init__(self, make_server):
        super().__init__()
        self._make_server = make_server
        self._target = None
        self._played = {}

    def play(self, case):
        if case not in self._played:
            self._target = self._target or self._start()
            self._played[case] = case.play(self._target)
        return self._played[case]

    def _start(self):
        make_server, self._make_server = self._make_server, None
        assert make_server, "the server did not start: see the first failure"
        server = self.enter_context(make_server())
        channel = self.enter_context(grpc.insecure_channel(server.grpc_url))
        return Target(server.http_port, server.metrics_port, channel)


class Fleet:
    def __init__(self, setup, repository):
        setup.write(repository)
        as_trusting = ("--allow-remote-uploads", "--allow-remote-log-off")  # as Triton always is
        make_ours = partial(Server, repository, *as_trusting, *setup.flags, *setup.newer_flags)
        self._ours = {name: Player(partial(make_ours, f"--grpc-transport={name}")) for name in TRANSPORTS}
        # Some cases leave Triton with requests that never end. It is not waited for, so its shared memory is left over.
        self._triton_memory = f"trimaran-differential-{os.getpid()}-{setup.name}-"
        hurry = ("--exit-timeout-secs=0", f"--backend-config=python,shm-region-prefix-name={self._triton_memory}")
        self._make_triton = partial(Server.triton, repository, *setup.flags, *hurry)
        self._triton = Player(self._make_triton)
        self._restarts_left = TRITON_RESTARTS

    def compare(self, case, transport):
        """Returns a report for each step that is wrong.

        Triton 2.51 now and then hangs or crashes on a busy machine, so a fresh one may get another try. Trimaran never.
        """
        if not case.for_triton:
            ours = self._ours[transport].play(case)
            return _reports(ours, [(step, None) for step, _ in ours])
        with ThreadPoolExecutor(1 if case.shares_files else 2) as threads:
            our_play = threads.submit(self._ours[transport].play, case)
            their_play = threads.submit(self._triton.play, case)
        ours = our_play.result()
        is_as_declared = all(step.expected.met_by(answer) for step, answer in ours)
        for _ in range(min(TRITON_RETRIES, self._restarts_left) if is_as_declared else 0):
            if not (trouble := their_play.exception() or _reports(ours, their_play.result())):
                break
            warnings.warn(f"asking a fresh Triton, after: {trouble!r}", stacklevel=1)
            self._restarts_left -= 1
            self._triton.close()
            self._triton = Player(self._make_triton)
            with ThreadPoolExecutor(1) as thread:
                their_play = thread.submit(self._triton.play, case)
        return _reports(ours, their_play.result())

    def close(self):
        with ThreadPoolExecutor() as threads:
            list(threads.map(Player.close, [self._triton, *self._ours.values()]))
        for region in Path("/dev/shm").glob(f"{self._triton_memory}*"):
            region.unlink(missing_ok=True)


def _reports(ours, theirs):
    return [
        f"step {number}: {problem}\n  Triton:   {_shown(triton)}\n  Trimaran: {_shown(trimaran)}"
        for number, ((step, trimaran), (_, triton)) in enumerate(zip(ours, theirs, strict=True), 1)
        if (problem := mismatch(step, triton, trimaran))
    ]


def _shown(answer):
    return str(answer or "not asked")[:SHOWN_CHARACTERS]
