"""grpcio logs a closed call only when it loses a race between its threads, so this hands its logger that error."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
from grpc._cython import cygrpc
from trimaran.model.options import LogOptions
from trimaran.telemetry.logs import Logs

Logs("gateway", LogOptions())
for error in (cygrpc.ExecuteBatchError("a closed call"), ValueError("a fault of ours")):
    cygrpc._LOGGER.error("raised by a servicer method", exc_info=error)
"""


def test_a_client_that_leaves_is_no_error():
    log = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert ("a fault of ours" in log, "a closed call" in log) == (True, False)
