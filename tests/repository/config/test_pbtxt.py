"""config.pbtxt in every spelling of the text format, and what is said of text that is not in it."""

import pytest

from tests.repository.config.models import assert_says
from trimaran.model.errors import Code, ServingError
from trimaran.repository.config.pbtxt import parse_config

CLEAN = """\
max_batch_size: 8
input [ { name: "X?", data_type: TYPE_FP32, dims: [ -1, 16 ], optional: true }, { name: "é#" } ]
parameters { key: "k" value: { string_value: "a - 1" } }
sequence_batching { direct { minimum_slot_utilization: 0.5 } }
"""

SPELLINGS = {
    "one line": ("\n", " "),
    "semicolons": ("\n", ";\n"),
    "commas": ("\n", ",\n"),
    "no commas between fields": (", d", " d"),
    "tabs": (": ", ":\t"),
    "no-break spaces": (": ", ":\xa0"),
    "no space after a colon": (": ", ":"),
    "a value on the next line": (": ", " :\n"),
    "comments": ("\n", " # 注释, تعليق, \"it's { ${x} 🙂\n"),
    "single quotes": ('"', "'"),
    "a colon before a list": ("input [", "input: ["),
    "a colon before a message": ("direct {", "direct: {"),
    "no colon before a message": ("value: {", "value {"),
    "angle brackets": ("{ minimum_slot_utilization: 0.5 }", "< minimum_slot_utilization: 0.5 >"),
    "a list in two parts": ("}, {", "} ] input [ {"),
    "a repeated message": (', { name: "é#" } ]', ' ] input { name: "é#" }'),
    "repeated scalars": ("dims: [ -1, 16 ]", "dims: -1 dims: 16"),
    "empty lists": ("optional", "dims: [] optional"),
    "a map as a list": (
        '{ key: "k" value: { string_value: "a - 1" } }',
        '[{ value { string_value: "a - 1" } key: "k" }]',
    ),
    "hexadecimal": ("16", "0x10"),
    "octal": ("16", "020"),
    "a space after a minus": ("[ -1", "[ - 1"),
    "an enum's number": ("TYPE_FP32", "11"),
    "True": ("true", "True"),
    "t": ("true", "t"),
    "1 for true": ("true", "1"),
    "a float's suffix": ("0.5", ".5f"),
    "an exponent": ("0.5", "5E-1"),
    "adjacent strings": ('"X?"', "\"X\"\n '?'"),
    "an escaped question mark": ("X?", r"X\?"),
    "octal escapes": ("é", r"\303\251"),
    "hexadecimal escapes": ("é", r"\xc3\xa9"),
    "a Unicode escape": ("é", r"\u00e9"),
}


def parse(text):
    warnings = []
    config, _ = parse_config(text, "config.pbtxt", warnings)
    assert warnings == []
    return config


def test_the_clean_text():
    config = parse(CLEAN)
    assert [(tensor.name, tensor.dims) for tensor in config.input] == [("X?", [-1, 16]), ("é#", [])]
    assert config.parameters["k"].string_value == "a - 1"


@pytest.mark.parametrize(("old", "new"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_spelling_gives_the_same_config(old, new):
    assert old in CLEAN
    assert parse(CLEAN.replace(old, new)) == parse(CLEAN)


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        ("max_batch_size: ${batch}", "max_batch_size", "unfilled placeholder ${batch}; replace it"),
        ('backend: "${backend}"', "backend", "unfilled placeholder ${backend}"),
        ("max_batch_size: {{ .Values.batch }}", "max_batch_size", "unfilled placeholder {{ .Values.batch }}"),
        ("max_batchsize: 8", "max_batchsize", "no field named \"max_batchsize\"; did you mean 'max_batch_size'?"),
        ("inputs [ {} ]", "inputs", "did you mean 'input'?"),
        ("input [ {}, { datatype: TYPE_FP32 } ]", "input[1].datatype", "did you mean 'data_type'?"),
        ("preferred_batch_size: 4", "preferred_batch_size", "it belongs inside dynamic_batching"),
        ("input { max_batch_size: 8", "input[0].max_batch_size", "it belongs at the top level: is a '}' missing"),
        ("threads: 2", "threads", "it belongs in trimaran.yaml"),
        ("response_cache { zzz: 1 }", "response_cache.zzz", "the choices are enable"),
        ("input { data_type: TYPE_FLOAT32 }", "input[0].data_type", "did you mean 'TYPE_FP32'?"),
        ("input { data_type: TYPE_BYTES }", "input[0].data_type", "did you mean 'TYPE_STRING'?"),
        ("input { data_type: int64 }", "input[0].data_type", "did you mean 'TYPE_INT64'?"),
        ('input { data_type: "TYPE_FP32" }', "input[0].data_type", "remove the quotes"),
        ("input { data_type: 4294967307 }", "input[0].data_type", "out of range"),
        ("instance_group { kind: gpu }", "instance_group[0].kind", "did you mean 'KIND_GPU'?"),
        ("backend: python", "backend", "put the value in quotes"),
        ("backend: “python”", "backend", "typographic quote"),
        ('backend: "python', "backend", "missing ending quote"),
        ('backend: "caf\udce9"', "backend", "save the file as UTF-8"),
        (r'runtime: "C:\Users"', "runtime", r"write \\ for a backslash"),
        ('max_batch_size: "8"', "max_batch_size", "a whole number without quotes"),
        ("max_batch_size = 8", "max_batch_size", "write 'max_batch_size: VALUE'"),
        ("max_batch_size: 4 max_batch_size: 8", "max_batch_size", "specified multiple times; keep one"),
        ("dynamic_batching {} sequence_batching {}", "sequence_batching", "keep one of the two"),
        ("input { dims: [None, 3] }", "input[0].dims", "-1 for a variable dimension"),
        ("input { dims: [1, 3,] }", "input[0].dims", "may not end with a comma"),
        ("input { dims: (1, 3) }", "input[0].dims", "in square brackets"),
        ("input { dims: 1, 3 }", "input[0].dims", "in square brackets"),
        ("input [ {} {} ]", "input[1]", 'Expected ",", found {'),
        ("input { dims: [1]", "input[0].dims", "the '{' on line 3 is never closed"),
        ('parameters { key: "k" value: "v" }', "parameters[0].value", 'write value { string_value: "v" }'),
        ("// a comment", "", "a comment starts with #"),
        ('{"name": "m"}', "", "this looks like JSON"),
        ("\u200bmax_batch_size: 8", "", r"remove the invisible character \u200b"),
        ("\x1b[32mmax_batch_size: 8", "", r"remove the invisible character \x1b"),
        ("```protobuf\nmax_batch_size: 8\n```", "", "code fence; remove this line"),
        ("<<<<<<< HEAD\nmax_batch_size: 8", "", "unresolved merge conflict"),
    ],
)
def test_text_that_does_not_parse(text, field, words):
    with pytest.raises(ServingError) as caught:
        parse(f"# Two lines\n# before it.\n{text}\n")
    place = f"config.pbtxt:3: {field}" if field else "config.pbtxt:3"
    assert_says(caught.value.message, place, "failed to read text proto: ", words)
    assert caught.value.code == Code.INTERNAL  # as in Triton, whose load route answers 500


def test_any_cut_or_lost_character_gives_a_config_or_a_message_with_a_line():
    for index in range(len(CLEAN)):
        for text in (CLEAN[:index], CLEAN[:index] + CLEAN[index + 1 :]):
            try:
                parse(text)
            except ServingError as error:
                assert error.message.split(":")[1] in ("1", "2", "3", "4"), error.message
