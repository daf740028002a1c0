"""JSON bodies as editors, Windows and other languages' libraries write them: the same answer, or a clear refusal."""

import json
from typing import NamedTuple

from tests.differential.cases.http_wire import malformed
from tests.differential.harness.answers import Success
from tests.differential.harness.http_calls import HTTP, post
from tests.differential.harness.steps import table
from tests.differential.setups import CONTROL, SERVING

WORDS = "Zoë’s \u00a0Мир 纪钙 👨\u200d🎨 <b>\t\x1b[0m\0\n"
LENIENT = "Triton cannot read this"


class Form(NamedTuple):
    body: bytes
    difference: str = ""
    refusal: str = ""


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def forms(document):
    text = json.dumps(document, indent=2, ensure_ascii=False)
    return {
        "UTF-8": Form(text.encode()),
        "escapes, minified": Form(json.dumps(document, separators=(",", ":")).encode()),
        "CRLF and blank lines": Form(f"\n{text}\n\n".replace("\n", "\r\n").encode()),
        "CR": Form(text.replace("\n", "\r").encode()),
        "keys in another order": Form(json.dumps(reversed_keys(document)).encode()),
        "a byte order mark": Form(text.encode("utf-8-sig")),
        "UTF-16": Form(text.encode("utf-16"), LENIENT),
        "UTF-16 with no mark": Form(text.encode("utf-16-be"), LENIENT),
        "a comment": Form(f"// mine\n{text}".encode(), refusal="line 1 column 1 (char 0), at '// mine"),
        "a code fence": Form(f"```json\n{text}\n```".encode(), refusal="at '```json"),
        "a trailing comma": Form(f"{text[:-2]},\n}}".encode(), refusal="}'"),
        "a no-break space": Form(text.replace(": ", ":\u00a0", 1).encode(), refusal="at '\\xa0"),
        "curly quotes": Form(text.replace('"', "“", 1).encode(), refusal="line 2 column 3 (char 4), at '\\u201c"),
        "cut short": Form(text[:-1].encode(), refusal="where it ends"),
    }


def judged(path, form, expected):
    call = post(path, form.body)
    if form.refusal:
        return malformed(call, ("failed to parse the request JSON buffer", form.refusal))
    return call.differs(form.difference, expected) if form.difference else call.expects(expected)


@table(SERVING, edges=True)
def saved_inference():
    document = {"id": "café", "inputs": [{"name": "X", "datatype": "BYTES", "shape": [1], "data": [WORDS]}]}
    expected = Success({"X": [WORDS]}, {"id": "café"})
    return {name: judged("/v2/models/text/infer", form, expected) for name, form in forms(document).items()}


@table(SERVING, edges=True)
def saved_generation():
    document = {"id": "café", "X": WORDS, "parameters": {"temperature": 0.5}}
    expected = Success(body={"id": "café", "X": WORDS})
    return {name: judged("/v2/models/text/generate", form, expected) for name, form in forms(document).items()}


@table(SERVING, edges=True)
def saved_numbers():
    def generate(model, number):
        return post(f"/v2/models/{model}/generate", b'{"X": %b}' % number)

    return {
        "an exponent": generate("vector", b"1.5E+2").holds({"X": 150}),
        "infinities": generate("vector", b"[Infinity, -Infinity]").holds({"X": [float("inf"), float("-inf")]}),
        "an integer with a point": malformed(generate("double", b"12.0"), "input 'X' is INT32"),
        "a number as text": malformed(generate("vector", b'"1.5"'), "input 'X' is FP32"),
        "null for a number": malformed(generate("vector", b"null"), "input 'X' is FP32"),
    }


@table(CONTROL, edges=True)
def saved_loads():
    path = "/v2/repository/models/annotated/load"
    tensor = {"data_type": "TYPE_INT32", "dims": [-1]}
    step = {"model_name": "double", "model_version": -1, "input_map": {"X": "X"}, "output_map": {"Y": "Y"}}

    def config(note):
        fields = {"platform": "ensemble", "input": [{"name": "X", **tensor}], "output": [{"name": "Y", **tensor}]}
        fields |= {"ensemble_scheduling": {"step": [step]}, "parameters": {"note": {"string_value": note}}}
        return json.dumps(fields, indent=2, ensure_ascii=False)

    def is_noted(note, difference=""):
        call = HTTP.config("annotated").viewed(lambda body: body["parameters"])
        expected = Success(body={"note": {"string_value": note}})
        return call.differs(difference, expected) if difference else call.expects(expected)

    def loads(name):
        note = f"{name}: Zoë 纪钙"
        form = forms({"parameters": {"config": config(note)}})[name]
        return [judged(path, form, Success()), *([] if form.refusal else [is_noted(note, form.difference)])]

    def with_config(text):
        return post(path, {"parameters": {"config": text}})

    return {name: loads(name) for name in forms({})} | {
        "a config with CRLF": [with_config(config("CRLF").replace("\n", "\r\n")), is_noted("CRLF")],
        "a config with a byte order mark": [
            with_config("\ufeff" + config("marked")).differs(LENIENT, Success()),
            is_noted("marked", LENIENT),
        ],
        "a config in text format": with_config('platform: "ensemble"').refused("failed to load 'annotated'"),
    }
