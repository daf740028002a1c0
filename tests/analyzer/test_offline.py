"""`trimaran infer --input`."""

import json
import math

import numpy as np
import pytest

from tests.analyzer.commands import run, start
from tests.analyzer.plain_server import PlainServer
from tests.support.server import wait_until
from trimaran.analyzer.offline.batch import answer_file
from trimaran.analyzer.offline.output_file import json_values
from trimaran.analyzer.rows import open_lines
from trimaran.client.endpoint import Endpoint, Target
from trimaran.model.errors import ServingError
from trimaran.model.tensor import from_array


@pytest.fixture
def source(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


def write_numbers(source, numbers):
    source.write_text("".join(json.dumps({"id": index, "X": x}) + "\n" for index, x in enumerate(numbers)))


def entries(output):
    return [json.loads(line) for line in output.read_bytes().splitlines()]


def doubled(output):
    return [entry["outputs"]["Y"][0][0] if "outputs" in entry else None for entry in entries(output)]


def answer(url, model, source, output, concurrency=16):
    return answer_file(Target(Endpoint.parse(url), model), source, output, concurrency)


@pytest.mark.slow
def test_bad_rows_fail_alone_and_order_is_kept(trimaran, source, output):
    numbers = [-1 if index % 50 == 7 else "text" if index == 20 else index for index in range(200)]
    write_numbers(source, numbers)
    done = run("infer", "picky", f"--url={trimaran.http_url}", f"--input={source}", f"--output={output}", status=3)

    assert doubled(output) == [None if x in (-1, "text") else 2 * x for x in numbers]
    assert [(entry["line"], entry["id"]) for entry in entries(output)] == [(index + 1, index) for index in range(200)]
    assert "a negative value" in entries(output)[7]["error"]
    assert "line 21: input X (FP32 [-1,1]): every value must be a number" in done.stderr
    assert "5 failed" in done.stderr
    batches = trimaran.json("/v2/models/picky/stats")["model_stats"][0]["batch_stats"]
    assert max(each["batch_size"] for each in batches) > 1  # the server was kept busy


@pytest.mark.slow
def test_it_resumes_after_kill_9(trimaran, source, output):
    write_numbers(source, range(1500))
    words = ("infer", "picky", f"--url={trimaran.http_url}", f"--input={source}", f"--output={output}")
    output.touch()
    for _ in range(2):
        with start(*words, "--concurrency=2") as process:
            wait_until(lambda size=output.stat().st_size: output.stat().st_size > size + 200)  # noqa: B008
            with pytest.raises(ServingError, match="another run is writing"):
                answer(trimaran.http_url, "picky", source, output)
            process.kill()
    assert 0 < output.read_bytes().count(b"\n") < 1500
    assert "Resuming after" in run(*words).stderr
    assert doubled(output) == [2 * x for x in range(1500)]


def test_a_cut_at_any_byte_resumes_to_the_same_file(source, output):
    write_numbers(source, [1, "text"])
    with PlainServer() as plain:
        assert answer(plain.url, "double", source, output) == 1
        whole = output.read_bytes()
        for size in [*range(0, len(whole), 7), whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 1, len(whole)]:
            output.write_bytes(whole[:size])
            assert answer(plain.url, "double", source, output) == 1
            assert output.read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize("model", ["running_mean", "mean_pipeline"])
def test_sequences_keep_their_order_and_their_state_across_a_stop(trimaran, source, output, model):
    def row(sequence_id, step):
        flags = {"sequence_id": sequence_id, "sequence_start": step == 0, "sequence_end": step == 19}
        return json.dumps({"VALUE": 2 * step, "parameters": flags}) + "\n"

    places = [(1, step) for step in range(20)] + [(number, step) for step in range(20) for number in (2, 3)]
    rows = ["bad\n", *(row(*place) for place in places)]
    source.write_text("".join(rows[:40]))
    assert answer(trimaran.http_url, model, source, output) == 1
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:30]))  # the server has seen ten more

    source.write_text("".join(rows))
    assert answer(trimaran.http_url, model, source, output) == 1
    assert [entry["outputs"]["MEAN"] for entry in entries(output)[1:]] == [[[step]] for _, step in places]


def test_no_other_file_is_resumed_or_harmed(source, output):
    write_numbers(source, [1, 2])
    with PlainServer() as plain:
        answer(plain.url, "double", source, output)
        write_numbers(source, [1, 3])
        for content, reason in [(output.read_bytes(), "line 2 answers another input"), (b"notes", "was not written")]:
            output.write_bytes(content)
            with pytest.raises(ServingError, match=reason):
                answer(plain.url, "double", source, output)
            assert output.read_bytes() == content
        with pytest.raises(ServingError, match="the same file"):
            answer(plain.url, "double", source, source)


def test_no_row_is_blamed_for_the_servers_trouble(source, output):
    write_numbers(source, range(60))
    with PlainServer() as plain:

        def overloaded_then_unloaded(number):
            plain.is_ready = number < 40
            return 404 if number >= 40 else 503 if number % 9 == 0 else 200

        plain.before_answer = overloaded_then_unloaded
        with pytest.raises(ServingError, match="refused with 404"):
            answer(plain.url, "double", source, output, concurrency=4)
        assert 0 < len(entries(output)) < 60
        plain.before_answer = lambda number: 200
        assert answer(plain.url, "double", source, output) == 0
    assert doubled(output) == [2 * x for x in range(60)]


def test_a_long_run_of_bad_rows_ends(source, output):
    write_numbers(source, ["text"] * 100 + [4])
    with PlainServer() as plain:
        assert answer(plain.url, "double", source, output, concurrency=1) == 100
    assert doubled(output)[-1] == 8


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")])
def test_every_form_of_row_as_people_save_it(trimaran, source, output, encoding, ending):
    rows = [
        '"bare \u2028 é"',
        "",
        '{"TEXT": ["a", {"b64": "/w=="}]}',
        '{"inputs": {"TEXT": "named"}, "parameters": {"priority": 0}}',
        '{"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [2], "data": ["x", "y"]}]}',
    ]
    source.write_bytes(ending.join(rows).encode(encoding))
    assert answer(trimaran.http_url, "echo", source, output) == 0
    assert {entry["line"]: entry["outputs"]["SAME"] for entry in entries(output)} == {
        1: ["bare \u2028 é"],
        3: ["a", {"b64": "/w=="}],
        4: ["named"],
        5: ["x", "y"],
    }


def test_rows_in_utf_16_that_is_cut_short(source):
    source.write_bytes('"a"\n"b"\n'.encode("utf-16")[:-1])
    with pytest.raises(ServingError, match="damaged UTF-16"), open_lines(source) as lines:
        list(lines)


@pytest.mark.slow
def test_each_unreadable_row_says_why(trimaran, source, output):
    reasons = {
        b'{"TEXT": "caf\xe9"}': "not UTF-8",
        b'{"TEXT": "cut': "not JSON",
        b'{"TEXT": "a", "TEXT": "b"}': "'TEXT' twice",
        b'{"text": "a"}': "unknown input 'text'",
        b'[{"TEXT": "a"}]': "jq -c",
        b'{"id": "\\ud800", "TEXT": "\\ud800"}': "surrogates",
        b'{"TEXT": "a", "parameters": [1]}': "parameters",
        b"[" * 100_000: "cannot be read",
    }
    source.write_bytes(b"\n".join(reasons))
    assert answer(trimaran.http_url, "echo", source, output) == len(reasons)
    for entry, reason in zip(entries(output), reasons.values(), strict=True):
        assert reason in entry["error"]


def test_values_that_json_lacks_are_named():
    tensor = from_array("Y", np.array([[0.5, math.nan], [math.inf, -math.inf]], np.float16))
    assert json_values(tensor) == [[0.5, "NaN"], ["Infinity", "-Infinity"]]
