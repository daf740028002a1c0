"""The compatibility page names every config field, flag and metric, and says of each what the code does."""

import re
from pathlib import Path

import pytest

from trimaran.cli.flags.table import FLAGS, UNSUPPORTED
from trimaran.repository.config.unsupported import UNSUPPORTED_FIELDS
from trimaran.scheduler.metrics.families import FAMILIES
from trimaran.wire.proto.model_config_pb2 import ModelConfig

DOC = Path(__file__).parents[1] / "docs/reference" / "triton-compatibility.md"


def rows(heading):
    """The cells of each row of the table under a heading."""
    section = DOC.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][2:]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def statuses(heading):
    return {name: status for cell, status in rows(heading) for name in names(cell)}


def field_statuses():
    return {
        f"{outer}.{name}".lstrip("."): status
        for inside, fields, status in rows("Config fields")
        for outer in names(inside) or [""]
        for name in names(fields)
    }


def leaf_fields(message, prefix=""):
    for field in message.fields:
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
        if inner and inner.fields:
            yield from leaf_fields(inner, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def test_the_fields_are_those_of_the_schema():
    parameter_keys = {entry.field for entry in UNSUPPORTED_FIELDS if entry.field.startswith("parameters.")}
    assert set(field_statuses()) == set(leaf_fields(ModelConfig.DESCRIPTOR)) | parameter_keys


def test_fields_are_called_ignored_or_refused_as_in_the_code():
    for path, status in field_statuses().items():
        entry = next((entry for entry in UNSUPPORTED_FIELDS if f"{path}.".startswith(f"{entry.field}.")), None)
        assert (": ignored" in status) == bool(entry and not entry.is_error), path
        if entry and entry.is_error:
            assert ": refused" in status, path


def test_the_flags_are_those_of_the_server():
    assert set(statuses("Flags")) == set(FLAGS)


@pytest.mark.parametrize(("word", "entries"), [("ignored", UNSUPPORTED), ("refused", ())])
def test_flags_are_called_ignored_or_refused_as_in_the_code(word, entries):
    documented = {name for name, status in statuses("Flags").items() if f": {word}" in status}
    assert documented == {entry.name for entry in entries}


def test_the_metrics_are_those_of_the_server():
    exported = {family.name for family in FAMILIES if family.name.startswith("nv_")}
    assert {name for name, status in statuses("Metrics").items() if status != "Not yet"} == exported


@pytest.mark.parametrize(
    "heading", ["Backends and repositories", "Protocol extensions", "Config fields", "Flags", "Metrics"]
)
def test_each_row_has_a_status_and_each_difference_a_reason(heading):
    assert rows(heading)
    for *_, status in rows(heading):
        assert re.match(r"Supported|Not yet|Different: \S|Trimaran only: \S", status)
