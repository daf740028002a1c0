"""The benchmark must refuse to time a server that answers wrongly."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from load_tests.calls import checked_call
from load_tests.h2load import measure
from load_tests.models import ADD_SUB, Question
from load_tests.servers import BenchmarkError, serving, triton_command

ROOT = Path(__file__).parents[2]
(QUESTION,) = ADD_SUB.questions(ROOT)

pytestmark = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    subprocess.run([ROOT / "scripts/install-peers", "triton", "h2load"], check=True)
    repository = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "model_repository/add_sub", repository / "add_sub")
    with serving(triton_command(), repository) as server:
        yield server


def test_right_answers_are_measured(server, protocol):
    result = measure(server, "add_sub", [checked_call(server, protocol, "add_sub", QUESTION)], 4, duration_s=0.05)
    assert result.requests_per_s > 0
    assert 0 < result.p50_us <= result.p99_us


def test_a_wrong_value_is_caught(server, protocol):
    question = Question(QUESTION.inputs, {"OUTPUT0": QUESTION.expected["OUTPUT1"]})
    with pytest.raises(BenchmarkError, match="wrong OUTPUT0"):
        checked_call(server, protocol, "add_sub", question)


def test_errors_during_a_run_are_caught(server, protocol):
    call = checked_call(server, protocol, "add_sub", QUESTION)
    with pytest.raises(BenchmarkError, match="expected 8 answers"):
        measure(server, "add_sub", [replace(call, body=call.body.replace(b"INPUT1", b"INPUT9"))], 4, duration_s=0.05)
