"""The benchmark must refuse to time a server that answers wrongly."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from load_tests.calls import checked_call
from load_tests.h2load import measure, run
from load_tests.models import ADD_SUB, Question, timed_questions
from load_tests.servers import BenchmarkError, serving, triton_command
from tests.support.server import peer

ROOT = Path(__file__).parents[2]
(QUESTION,) = ADD_SUB.questions(ROOT)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("protocol", ["http", "grpc"])]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    peer("tritonserver")
    peer("h2load")
    repository = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "model_repository/add_sub", repository / "add_sub")
    with serving(triton_command(), repository) as server:
        yield server


def test_right_answers_are_measured(server, protocol):
    result = measure(server, "add_sub", [checked_call(server, protocol, "add_sub", QUESTION)], 4, duration_s=0.05)
    assert result.requests_per_s > 0
    assert 0 < result.p50_us <= result.p99_us


@pytest.mark.parametrize("in_flight", [1, 8])
def test_half_of_the_timed_requests_have_ids_and_other_shapes(server, protocol, in_flight):
    def rows():
        return json.loads(server.http("/v2/models/add_sub/stats")[1])["model_stats"][0]["inference_count"]

    calls = [checked_call(server, protocol, "add_sub", each) for each in timed_questions(ADD_SUB, ROOT, in_flight)]
    assert [b"request-" in call.body for call in calls] == [False, True, False, True]
    run(server, "add_sub", calls, in_flight, 8)  # which waits until the server has counted everything
    before = rows()
    run(server, "add_sub", calls, in_flight, 40)
    assert rows() - before == 20 * 1 + 10 * 2 + 10 * 3


def test_a_wrong_value_is_caught(server, protocol):
    question = Question(QUESTION.inputs, {"OUTPUT0": QUESTION.expected["OUTPUT1"]})
    with pytest.raises(BenchmarkError, match="wrong OUTPUT0"):
        checked_call(server, protocol, "add_sub", question)


def test_errors_during_a_run_are_caught(server, protocol):
    call = checked_call(server, protocol, "add_sub", QUESTION)
    with pytest.raises(BenchmarkError, match="expected 8 answers"):
        measure(server, "add_sub", [replace(call, body=call.body.replace(b"INPUT1", b"INPUT9"))], 4, duration_s=0.05)
