import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

START = """
import io, logging, sys
from trimaran.model.options import LogOptions
from trimaran.telemetry.logs import Logs
from trimaran.worker.prints import log_prints
log_prints(Logs("m", LogOptions(log_format="json", log_info=False, log_file=sys.argv[1]), 1))
assert "numpy" not in sys.modules
"""


def run(code, log_file=""):
    return subprocess.run([sys.executable, "-c", START + code, log_file], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("code", "messages"),
    [
        ("print('a', 1, '100%'); print('b\\nc', file=sys.stderr)", ["a 1 100%", "b\nc"]),
        ("print('a', end='', flush=True); print('b', end='')", ["a", "b"]),
        ("sys.stdout.buffer.write(b'\\xff\\n'); assert sys.stdout.fileno() == 1", ["\\xff"]),
        ("sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('a', flush=True)", ["a"]),
        ("sys.stdout.reconfigure(line_buffering=True); print('a')", ["a"]),
        ("logging.basicConfig(force=True, format='%(message)s'); logging.error('a'); print('b')", ["a", "b"]),
        ("for _ in range(3): print('x' * 40_000, end='')", ["x" * 80_000, "x" * 40_000]),
    ],
    ids=range(7),
)
def test_whatever_is_printed_is_a_record(code, messages):
    outcome = run(code)
    assert [json.loads(line)["message"] for line in outcome.stderr.splitlines()] == messages
    assert not outcome.stdout


def test_printing_survives_a_full_disk():
    assert json.loads(run("print('a')", "/dev/full").stderr)["message"] == "a"
