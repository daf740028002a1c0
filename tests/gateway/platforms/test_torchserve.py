"""The requests of TorchServe's inference documentation."""

import pytest
from urllib3 import encode_multipart_formdata

pytestmark = pytest.mark.slow

PHOTOGRAPH = b"\xff\xd8\r\n--\r\n\r\n" + bytes(range(256)) * 2000 + b"\r\n"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
SENSORS = {"tag": "foo", "signal": [1, 2, 3, 4, 5], "sensor": [[1, 2], [3, 4]]}


def multipart(*fields):
    body, content_type = encode_multipart_formdata(fields)
    return body, {"Content-Type": content_type}


def test_ping(server):
    answer = server.main("GET", "/ping")
    assert (answer.status, answer.json) == (200, {"status": "Healthy"})


def test_a_file_goes_in_and_out_as_it_is(server):
    for method, body, headers in [
        ("PUT", PHOTOGRAPH, {}),  # curl -T
        ("POST", PHOTOGRAPH, FORM),  # curl --data-binary
        ("POST", *multipart(("data", ("kitten.jpg", PHOTOGRAPH)))),  # curl -F
    ]:
        answer = server.main(method, "/predictions/echo", body, headers)
        assert answer.headers["Content-Type"] == "application/octet-stream"
        assert answer.body == PHOTOGRAPH


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (b"data=caf%C3%A9+noir", FORM, "café noir"),
        (b"1+1=2", FORM, "1+1=2"),
        (b"data", FORM, "data"),
        ({"data": "hello"}, {}, "hello"),
        ({"question": "why"}, {}, '{"question": "why"}'),
    ],
)
def test_text(server, body, headers, expected):
    answer = server.main("POST", "/predictions/echo", body, headers)
    assert (answer.body.decode(), answer.headers["Content-Type"]) == (expected, "text/plain; charset=utf-8")


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected"),
    [
        ("double", [4], {}, [8]),
        ("double/1.0", {"X": [4]}, {}, [8]),
        ("double/1", b'{"body": [4]}', FORM, [8]),
        ("double", b"\xef\xbb\xbf[4]\r\n", {}, [8]),
        ("half_plus_three", 4, {}, 5),
        ("total", b"\xff\x01", {}, [256]),
        ("total", [1, 2], {}, [3]),
        ("sensors", SENSORS, {}, {"tag_bytes": "foo", "peak": 5, "halved": [[0.5, 1], [1.5, 2]]}),
        (
            "sensors",
            *multipart(*((name, str(value)) for name, value in SENSORS.items())),
            {"tag_bytes": "foo", "peak": 5, "halved": [[0.5, 1], [1.5, 2]]},
        ),
    ],
)
def test_tensors(server, path, body, headers, expected):
    answer = server.main("POST", f"/predictions/{path}", body, headers)
    assert (answer.status, answer.json) == (200, expected)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "exception", "phrase"),
    [
        ("/predictions/absent", [1], {}, 404, "ModelNotFound", "Model not found: absent"),
        ("/predictions/double/2.0", [1], {}, 404, "ModelNotFound", "version: 2 does not exist"),
        ("/predictions/double/1.5", [1], {}, 404, "ModelNotFound", "whole number"),
        ("/predictions/double", b"\xff\xd8", {}, 400, "BadRequest", "failed to parse"),
        ("/predictions/double", b"", {}, 400, "BadRequest", "failed to parse"),
        ("/predictions/double", [1, 2], {}, 400, "BadRequest", "unexpected shape"),
        ("/predictions/sensors", [1], {}, 400, "BadRequest", "under its input's name"),
        ("/predictions/echo", *multipart(("data", "a"), ("data", "b")), 400, "BadRequest", "given twice"),
        (
            "/predictions/echo",
            b"--x\r\n",
            {"Content-Type": "multipart/form-data; boundary=x"},
            400,
            "BadRequest",
            "boundary",
        ),
        ("/predictions/echo", b"data=" + b"&" * 5000, FORM, 400, "BadRequest", "--max-tensor-count"),
        ("/predictions/echo", b"crash", {}, 500, "InternalServer", "ZeroDivisionError"),
        ("/explanations/double", [1], {}, 501, "InternalServer", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(server, path, body, headers, status, exception, phrase):
    answer = server.main("POST", path, body, headers)
    assert (answer.status, answer.json["code"], answer.json["type"]) == (status, status, f"{exception}Exception")
    assert phrase in answer.json["message"]


def test_a_wrong_method_gets_this_apis_form(server):
    answer = server.main("DELETE", "/predictions/double")
    assert (answer.status, answer.json["code"], answer.json["type"]) == (405, 405, "MethodNotAllowedException")
