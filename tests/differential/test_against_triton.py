"""Plays every case on real Triton and on Trimaran, and compares what they answer.

Statuses, bodies and content types must be equal. An error message must hold the case's key phrase on both sides.
A deliberate difference is declared on its step, with `differs` or `ours_only`. Pick cases with `-k`.
"""

import os
from pathlib import Path

import pytest

from tests.differential.cases import CASES
from tests.differential.harness.fleet import TRITON, Fleet
from tests.differential.harness.grpc_calls import Rpc
from tests.differential.harness.steps import mismatch

TRITONSERVER = Path(os.environ.get("PEERS") or "~/.cache/trimaran/peers").expanduser() / "bin" / "tritonserver"
TRANSPORTS = ("ngh2", "grpcio")
SHOWN_CHARACTERS = 3000


def runs():
    for case in sorted(CASES, key=lambda case: case.setup.name):
        uses_grpc = any(isinstance(step, Rpc) for step in case.walk())
        group = pytest.mark.xdist_group(case.setup.name)
        for transport in TRANSPORTS if uses_grpc else TRANSPORTS[:1]:
            yield pytest.param(
                case, transport, id=f"{case.name} ({transport})" if uses_grpc else case.name, marks=group
            )


@pytest.fixture(scope="module")
def fleet_for(tmp_path_factory):
    """Keeps one setup's servers running at a time: the cases come sorted by setup."""
    if not TRITONSERVER.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"Triton is not at {TRITONSERVER}: run scripts/install-peers, or set PEERS")
    running = {}

    def stop():
        while running:
            running.popitem()[1].close()

    def fleet_for(setup):
        if setup not in running:
            stop()
            running[setup] = Fleet(setup, tmp_path_factory.mktemp(setup.name))
        return running[setup]

    yield fleet_for
    stop()


@pytest.mark.parametrize(("case", "transport"), list(runs()))
def test_case(fleet_for, case, transport):
    fleet = fleet_for(case.setup)
    ours = fleet.play(case, transport)
    theirs = fleet.play(case, TRITON) if case.for_triton else [(step, None) for step, _ in ours]
    reports = [
        f"step {number}: {problem}\n  Triton:   {shown(triton)}\n  Trimaran: {shown(trimaran)}"
        for number, ((step, trimaran), (_, triton)) in enumerate(zip(ours, theirs, strict=True), 1)
        if (problem := mismatch(step, triton, trimaran))
    ]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


def shown(answer):
    return str(answer or "not asked")[:SHOWN_CHARACTERS]
