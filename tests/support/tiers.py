"""A pytest plugin for the marker `slow`. The tests that lack it are `make test-quick`, and may start no process."""

import re
import sys
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_SLOW_FOLDERS = {_TESTS / "end_to_end", _TESTS / "gpu"}  # their tests need no marker of their own
_SLOW_MODULE = re.compile(r"^pytestmark = .*\bpytest\.mark\.slow\b", re.MULTILINE)
_PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
# The modules that take longest.
_LONGEST = {
    "test_against_triton.py",
    "test_chaos_run.py",
    "test_cluster.py",
    "test_contract.py",
    "test_import.py",
    "test_large_answers.py",
    "test_openai.py",
    "test_restarts.py",
    "test_serve.py",
    "test_tune.py",
}

_in_quick_test = False


def pytest_configure():
    sys.addaudithook(_refuse_process)


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not even import a module that is slow as a whole, since a framework takes seconds to load."""
    if config.option.markexpr == "not slow" and (
        collection_path in _SLOW_FOLDERS
        or (collection_path.match("test_*.py") and _SLOW_MODULE.search(collection_path.read_text()))
    ):
        return True
    return None


def pytest_itemcollected(item):
    if item.path.parent in _SLOW_FOLDERS:
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Parallel processes end together if the short modules come last."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: (item.path.name not in _LONGEST, item.path not in slow))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global _in_quick_test  # noqa: PLW0603
    _in_quick_test = not item.get_closest_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """The fixtures of other tests may end here."""
    global _in_quick_test  # noqa: PLW0603
    _in_quick_test = False


def _refuse_process(event, _arguments):
    if _in_quick_test and event in _PROCESS_EVENTS:
        pytest.fail(
            "a test that starts a process must be marked slow: put `@pytest.mark.slow` on it, "
            "or `pytestmark = pytest.mark.slow` in its module"
        )
