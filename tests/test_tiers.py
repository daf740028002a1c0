"""The quick tier starts no process, and leaves out whatever is marked slow."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import TIMEOUT_S, Server

STARTS = {
    "a server": lambda: Server("models").start(),
    "subprocess": lambda: subprocess.call(["true"]),
    "a thread": lambda: ThreadPoolExecutor(1).submit(subprocess.call, ["true"]).result(),
    "asyncio": lambda: asyncio.run(asyncio.create_subprocess_exec("true")),
    "fork": lambda: os.fork() or os._exit(0),
    "posix_spawn": lambda: os.posix_spawnp("true", ["true"], {}),
    "system": lambda: os.system("true"),
}
MIXED = """
import pytest, subprocess

@pytest.fixture
def process():
    subprocess.call(["true"])

def test_plain(): pass

def test_unmarked(process): pass

@pytest.mark.slow
def test_marked(process): pass
"""
HEAVY = """
import pytest
open("imported", "w").close()
pytestmark = [pytest.mark.slow]

def test_heavy(): pass
"""


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_an_unmarked_test_cannot_start_a_process(start):
    with pytest.raises(pytest.fail.Exception, match=r"put `@pytest\.mark\.slow` on it"):
        start()


@pytest.mark.slow
@pytest.mark.parametrize(("selection", "passed"), [("not slow", ["plain"]), ("slow", ["heavy", "marked"])])
def test_each_test_is_in_one_tier(selection, passed, tmp_path):
    (tmp_path / "test_mixed.py").write_text(MIXED)
    (tmp_path / "test_heavy.py").write_text(HEAVY)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.tiers", "-rA", "-m", selection]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    lines = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
    ).stdout.splitlines()
    assert [line.partition("::test_")[2] for line in lines if line.startswith("PASSED")] == passed
    assert any(line.startswith("ERROR test_mixed.py::test_unmarked") for line in lines) == (selection == "not slow")
    assert (tmp_path / "imported").exists() == (selection == "slow")
