"""The requests of TensorFlow Serving's REST documentation."""

import math
import re

import pytest

pytestmark = pytest.mark.slow

PREDICT = "/v1/models/half_plus_three:predict"
ROWS = [
    {"tag": "foo", "signal": [1, 2, 3, 4, 5], "sensor": [[1, 2], [3, 4]]},
    {"tag": {"b64": "/wA="}, "signal": [3, 4, 1, 2, 9], "sensor": [[4, 5], [6, 8]]},
]
PREDICTIONS = [
    {"tag_bytes": {"b64": "Zm9v"}, "peak": 5, "halved": [[0.5, 1], [1.5, 2]]},
    {"tag_bytes": {"b64": "/wA="}, "peak": 9, "halved": [[2, 2.5], [3, 4]]},
]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (PREDICT, {"instances": [1.0, 2.0, 5.0]}, {"predictions": [3.5, 4.0, 5.5]}),
        (PREDICT, {"instances": [{"x": 1}], "signature_name": "serving_default"}, {"predictions": [3.5]}),
        (PREDICT, {"inputs": [1, 2]}, {"outputs": [3.5, 4]}),
        (PREDICT, b'\xef\xbb\xbf{"inputs":\r\n{"x": [-Infinity]}}\r\n', {"outputs": [-math.inf]}),
        ("/v1/models/half_plus_three/versions/123:predict", {"inputs": {"x": [4]}}, {"outputs": [5]}),
        ("/v1/models/double:predict", {"instances": [[1], [2]]}, {"predictions": [[2], [4]]}),
        (
            "/v1/models/echo:predict",
            {"instances": ["fö", {"b64": "/w=="}]},
            {"predictions": [["fö"], [{"b64": "/w=="}]]},
        ),
        ("/v1/models/echo:predict", {"inputs": [{"b64": "_w"}]}, {"outputs": [[{"b64": "/w=="}]]}),
        ("/v1/models/sensors:predict", {"instances": ROWS}, {"predictions": PREDICTIONS}),
        ("/v1/models/sensors:predict", {"inputs": columns(ROWS)}, {"outputs": columns(PREDICTIONS)}),
    ],
)
def test_predict(server, path, body, expected):
    answer = server.main("POST", path, body)
    assert (answer.status, answer.json) == (200, expected)


def test_more_rows_than_a_batch_are_split_and_counted(server):
    def successes():
        return float(re.search(r'request_success\{model="half_plus_three".*\} (\S+)', server.metrics())[1])

    before = successes()
    answer = server.main("POST", PREDICT, {"instances": list(range(10))})
    assert answer.json == {"predictions": [x / 2 + 3 for x in range(10)]}
    assert successes() - before == 3
    assert (
        server.main("POST", "/v1/models/sensors:predict", {"instances": ROWS * 3}).json["predictions"]
        == PREDICTIONS * 3
    )


def test_a_large_body(server):
    texts = [letter * 300_000 for letter in "abcde"]
    answer = server.main("POST", "/v1/models/echo:predict", {"instances": texts})
    assert answer.json == {"predictions": [[text] for text in texts]}


@pytest.mark.parametrize(
    ("path", "body", "status", "phrase"),
    [
        ("/v1/models/half:predict", {"instances": [1]}, 404, "Servable not found for request: Latest(half)"),
        ("/v1/models/double/versions/7:predict", {"instances": [1]}, 404, "Specific(double, 7)"),
        ("/v1/models/half/metadata", None, 404, "Latest(half)"),
        ("/v1/models/half", None, 404, "Could not find any versions of model half"),
        ("/v1/models/double/versions/7", None, 404, "Could not find version 7 of model double"),
        ("/v1/models/double:regress", {"examples": [{"x": 1}]}, 501, "call :predict"),
        ("/v1/models/double/labels/stable:predict", {"instances": [1]}, 501, "labels"),
        (PREDICT, b"{", 400, "failed to parse"),
        (PREDICT, [1], 400, "Expected `object`"),
        (PREDICT, {}, 400, "either 'instances'"),
        (PREDICT, {"instances": [1], "inputs": [1]}, 400, "not both"),
        (PREDICT, {"instances": []}, 400, "at least one row"),
        (PREDICT, {"instances": [1] * 20_000}, 400, "send at most 16384"),
        ("/v1/models/echo:predict", {"instances": ["a" * 5_000_000] * 5}, 400, "send at most 4 rows"),
        (PREDICT, {"inputs": []}, 400, "at least one row"),
        (PREDICT, {"inputs": {}}, 400, "missing required input"),
        (PREDICT, {"instances": [1], "signature_name": "other"}, 400, '"other" not found in signature def'),
        (PREDICT, {"instances": [1, [2]]}, 400, "ragged"),
        (PREDICT, {"instances": [[1], [2, 3]]}, 400, "ragged"),
        (PREDICT, {"instances": [[1, 2]]}, 400, "unexpected shape"),
        (PREDICT, {"instances": ["one"]}, 400, "is FP32"),
        (PREDICT, {"instances": [None]}, 400, "is FP32"),
        (PREDICT, {"instances": [{"x": 1}, 2]}, 400, "element 1"),
        (PREDICT, {"instances": [{"z": 1}]}, 400, "its inputs are ['x']"),
        (PREDICT, b'{"inputs": %b}' % (b"[" * 100 + b"]" * 100), 400, "--max-tensor-rank"),
        (PREDICT, b'{"inputs": %b}' % (b"[" * 200 + b"]" * 200), 400, "--max-json-depth"),
        ("/v1/models/sensors:predict", {"instances": [1]}, 400, "under its input's name"),
        ("/v1/models/sensors:predict", {"instances": [ROWS[0] | {"signal": [2**40] * 5}]}, 400, "out of range"),
        ("/v1/models/echo:predict", {"instances": [{"b64": "*"}]}, 400, "cannot be decoded"),
        ("/v1/models/echo:predict", {"instances": [7]}, 400, "takes strings"),
        ("/v1/models/echo:predict", {"instances": [*"abcd", "crash"]}, 500, "ZeroDivisionError"),
    ],
)
def test_errors(server, path, body, status, phrase):
    answer = server.main("GET" if body is None else "POST", path, body)
    assert (answer.status, list(answer.json)) == (status, ["error"])
    assert phrase in answer.json["error"]


def test_status_shares_its_path_with_the_openai_api(server):
    versions = [{"version": "123", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}]
    assert server.main("GET", "/v1/models/half_plus_three/versions/123").json == {"model_version_status": versions}
    both = server.main("GET", "/v1/models/half_plus_three").json
    assert (both["model_version_status"], both["id"], both["object"]) == (versions, "half_plus_three", "model")
    assert server.main("GET", "/v1/models").json["object"] == "list"


def test_the_status_of_an_unloaded_model(server):
    server.json("/v2/repository/models/sensors/unload", {})
    states = [each["state"] for each in server.main("GET", "/v1/models/sensors").json["model_version_status"]]
    predicted = server.main("POST", "/v1/models/sensors:predict", {"instances": ROWS})
    server.json("/v2/repository/models/sensors/load", {})
    assert (states, predicted.status) == (["END"], 404)


def test_metadata(server):
    shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    signature = {
        "inputs": {"x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "x"}},
        "outputs": {"y": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "y"}},
        "method_name": "tensorflow/serving/predict",
    }
    assert server.main("GET", "/v1/models/half_plus_three/metadata").json == {
        "model_spec": {"name": "half_plus_three", "signature_name": "", "version": "123"},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }
