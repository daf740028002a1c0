import json
import logging

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trimaran.model.request import Request
from trimaran.model.trace import TraceContext
from trimaran.telemetry.log_formats import JsonFormatter, TextFormatter, serving

FORGERY = 'x"}] \r\nE0101 00:00:00.000000 1 control] forged\u2028\x85\x1b[2J\ud800'
any_text = st.text(st.characters(), min_size=1, max_size=40)


def formatted(formatter, message, *request_ids, **extra):
    token = serving.set([Request([], [], id=each, trace=TraceContext("ab", "cd")) for each in request_ids])
    try:
        return formatter.format(logging.makeLogRecord({"msg": message, "levelno": logging.INFO, **extra}))
    finally:
        serving.reset(token)


@given(any_text)
@example(FORGERY)
def test_any_text_stays_inside_its_json_line(text):
    [line] = formatted(JsonFormatter("worker", {}), text, text, model=text).encode().decode().splitlines()
    entry, expected = json.loads(line), json.loads(json.dumps(text))
    assert (entry["message"], entry["request_id"], entry["model"]) == (expected,) * 3


@given(any_text)
@example(FORGERY)
def test_no_text_begins_a_line_of_the_text_form(text):
    _, *further = formatted(TextFormatter(text, False), text, text, trimaran_access={"path": text}).splitlines()
    assert all(line.startswith("    ") for line in further)


@pytest.mark.parametrize(
    ("request_ids", "ending"),
    [
        ([], " m] hello"),
        (["r-1"], " m request_id=r-1 trace_id=ab] hello"),
        (["a trace_id=0] b"], ' m request_id="a trace_id=0] b" trace_id=ab] hello'),
        (["a", "b"], ' m request_ids=["a","b"] trace_ids=["ab","ab"]] hello'),
    ],
)
def test_a_line_names_the_requests_that_are_served(request_ids, ending):
    assert formatted(TextFormatter("m", False), "hello", *request_ids).endswith(ending)
