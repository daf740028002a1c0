"""Plays every case on real Triton and on Trimaran, and compares what they answer.

Statuses, bodies and content types must be equal. An error message must hold the case's key phrase on both sides.
A deliberate difference is declared on its step, with `differs` or `ours_only`. Pick cases with `-k`.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.differential.cases import CASES
from tests.differential.harness.fleet import TRANSPORTS, Fleet
from tests.differential.harness.grpc_calls import Rpc
from tests.support.server import peer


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
    """The cases come sorted by setup, so one setup's servers stop while those of the next start."""
    peer("tritonserver")
    running, stopping = {}, []

    def stop():
        while running:
            stopping.append(threads.submit(running.popitem()[1].close))

    def fleet_for(setup):
        if setup not in running:
            stop()
            running[setup] = Fleet(setup, tmp_path_factory.mktemp(setup.name))
        return running[setup]

    with ThreadPoolExecutor() as threads:
        yield fleet_for
        stop()
    for stopped in stopping:
        stopped.result()


@pytest.mark.parametrize(("case", "transport"), list(runs()))
def test_case(fleet_for, case, transport):
    if reports := fleet_for(case.setup).compare(case, transport):
        pytest.fail("\n".join(reports), pytrace=False)
