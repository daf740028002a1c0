"""Parses trimaran.yaml into ModelSettings.

PyYAML gives the tree and the schema says what each scalar is, since YAML's own guesses read a tensor named `on` as
true and `1e3` as text.
"""

import contextlib
import math
import re
from typing import Any, Literal, get_args, get_origin

import msgspec
import yaml

from trimaran.model.settings import (
    Amount,
    Count,
    CountOrZero,
    Duration,
    Factor,
    Milliseconds,
    ModelSettings,
    PaddingValue,
    Percent,
    Period,
    PoolName,
    Proportion,
    Sample,
    Utilization,
    Version,
)
from trimaran.repository.config.location import FieldPath, Location, suggest
from trimaran.repository.config.text import as_windows_1252, stray_line
from trimaran.wire.proto.model_config_pb2 import ModelConfig

FORMAT_VERSION = 1

_CONFIG_FIELDS = frozenset(ModelConfig.DESCRIPTOR.fields_by_name)
_MAX_LISTED_VALUES = 100_000
_MAX_DIMENSIONS = 16
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTATIONS = {
    Count | None: "a whole number, 1 or more",
    Milliseconds | None: "a number of milliseconds above 0, without a unit",
    int | None: "a whole number",
    Count: "a whole number, 1 or more",
    CountOrZero: "a whole number, 0 or more",
    Milliseconds: "a number of milliseconds above 0, without a unit",
    Duration: "a number of seconds, 1 or more, without a unit",
    Utilization: "a share above 0 and up to 1, such as 0.7",
    PaddingValue: "a number",
    Period: "a number of seconds, 0.01 or more, without a unit",
    Proportion: "a number from 0 to 1",
    Percent: "a number above 0 and up to 100, without a % sign",
    Amount: "a number, 0 or more",
    Factor: "a number, 1 or more",
    Version: "the number of a version",
}


def parse_settings(text: str, file: str) -> tuple[ModelSettings, Location]:
    lines: dict[FieldPath, int] = {}
    root = Location(file, lines)
    if stray := stray_line(text):
        raise root.on_line(stray[0]).error(f"invalid YAML: {stray[1]}")
    try:
        document = _compose(as_windows_1252(text), root)
        return _settings(document, root, lines) if document else ModelSettings(), root
    except RecursionError:
        raise root.error("invalid YAML: it is nested too deeply, or an alias includes itself") from None


def _settings(document: yaml.Node, root: Location, lines: dict[FieldPath, int]) -> ModelSettings:
    entries = _entries(document, root.on_line(document.start_mark.line + 1), lines)
    if (version := entries.pop("version", None)) and not _is_null(version):
        number = _convert(version, Count | None, root.at("version"), lines)
        if number > FORMAT_VERSION:
            raise root.at("version").error(
                f"this file is of format {number}, and this Trimaran reads format {FORMAT_VERSION}; upgrade Trimaran"
            )
    settings: ModelSettings = _struct(entries, ModelSettings, root, lines)
    return settings


def _compose(text: str, root: Location) -> yaml.Node | None:
    # No-break spaces come with text copied from a web page.
    text = re.sub(r"[ \t]+$", "", text.replace("\xa0", " "), flags=re.MULTILINE)
    try:
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        location = root.on_line(error.problem_mark.line + 1) if error.problem_mark else root
        fix = "; use spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        raise location.error(f"invalid YAML: {error.problem}{fix}") from None
    except yaml.reader.ReaderError as error:
        location = root.on_line(text.count("\n", 0, error.position) + 1)
        raise location.error(f"invalid YAML: remove the control character {text[error.position]}") from None
    except (OverflowError, ValueError):
        raise root.error("invalid YAML: a \\U escape names no character; correct it, or use single quotes") from None
    if len(documents) > 1:
        raise root.on_line(documents[1].start_mark.line + 1).error("a second document starts here; remove the '---'")
    return documents[0] if documents else None


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value in _NULLS


def _entries(node: yaml.Node, location: Location, lines: dict[FieldPath, int]) -> dict[str, yaml.Node]:
    if _is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise location.error(f"expected 'key: value' lines, with a space after the colon, but got {_describe(node)}")
    entries: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise location.on_line(line).error(f"expected a name as the key, but got {_describe(key)}")
        if key.value == "<<":
            for included in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _entries(included, location, lines) | merged
            continue
        here = location.at(key.value)
        if key.value in entries:
            raise here.on_line(line).error(f"this key is already set on line {lines[here.path]}; keep one")
        entries[key.value], lines[here.path] = value, line
    return merged | entries


def _struct(entries: dict[str, yaml.Node], struct: Any, location: Location, lines: dict[FieldPath, int]) -> Any:
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    values = {}
    for key, node in entries.items():
        if key not in fields:
            is_tritons = struct is ModelSettings and key in _CONFIG_FIELDS
            fix = "it belongs in config.pbtxt" if is_tritons else suggest(key, fields)
            raise location.at(key).error(f"unknown key; {fix}")
        if not _is_null(node):
            values[key] = _convert(node, fields[key].type, location.at(key), lines)
    for field in fields.values():
        if field.required and values.get(field.name) in (None, {}):
            raise location.error(f"must specify '{field.name}'")
    return struct(**values)


def _convert(node: yaml.Node, annotation: Any, location: Location, lines: dict[FieldPath, int]) -> Any:
    if annotation == PoolName | None:
        try:
            return msgspec.convert(node.value, PoolName)
        except msgspec.ValidationError:
            raise location.error(
                f"expected the name of one pool, such as gpu-large, but got {_describe(node)}"
            ) from None
    if annotation in _EXPECTATIONS:
        try:
            return msgspec.convert(_number(node), annotation)
        except msgspec.ValidationError:
            raise location.error(f"expected {_EXPECTATIONS[annotation]}, but got {_describe(node)}") from None
    if annotation in (bool, bool | None):
        if not isinstance(node, yaml.ScalarNode) or node.value.strip().lower() not in _BOOLEANS:
            raise location.error(f"expected true or false, but got {_describe(node)}")
        return _BOOLEANS[node.value.strip().lower()]
    if annotation is Sample:
        return _sample(node, location, lines)
    if annotation is str:
        if not isinstance(node, yaml.ScalarNode):
            raise location.error(f"expected a name, but got {_describe(node)}")
        return node.value.strip()
    if get_origin(annotation) is tuple:
        return tuple(_convert(item, get_args(annotation)[0], location, lines) for item in _items(node, location))
    kind, *_ = get_args(annotation) or [annotation]  # without its "| None"
    if get_origin(kind) is Literal:
        word = node.value.strip().lower() if isinstance(node, yaml.ScalarNode) else None
        if word not in get_args(kind):
            raise location.error(f"expected one of {', '.join(get_args(kind))}, but got {_describe(node)}")
        return word
    entries = _entries(node, location, lines)
    if get_origin(annotation) is dict:
        element = get_args(annotation)[1]
        return {
            _key(key, kind, location.at(key), lines): _convert(value, element, location.at(key), lines)
            for key, value in entries.items()
        }
    return _struct(entries, kind, location, lines)


def _key(key: str, annotation: Any, location: Location, lines: dict[FieldPath, int]) -> Any:
    return key if annotation is str else _convert(yaml.ScalarNode("", key), annotation, location, lines)


def _items(node: yaml.Node, location: Location) -> list[yaml.Node]:
    if not isinstance(node, yaml.SequenceNode):
        raise location.error(f"expected a list, such as [1, 2], but got {_describe(node)}")
    return list(node.value)


def _sample(node: yaml.Node, location: Location, lines: dict[FieldPath, int]) -> Sample:
    """One value, nested lists, or either of them as `values` beside a `shape`."""
    if isinstance(node, yaml.MappingNode):
        entries = _entries(node, location, lines)
        if set(entries) != {"shape", "values"}:
            raise location.error("expected a list of values, or the two keys 'shape' and 'values'")
        shape = _convert(entries["shape"], tuple[Count | None, ...], location.at("shape"), lines)
        return Sample(_sample(entries["values"], location.at("values"), lines).values, list(shape))
    shape, level = [], [node]
    while level and not all(isinstance(item, yaml.ScalarNode) for item in level):
        rows = [_items(item, location) for item in level]
        if len({len(row) for row in rows}) > 1:
            raise location.error("the lists differ in length; a tensor's rows are all as long")
        if len(rows) * len(rows[0]) > _MAX_LISTED_VALUES or len(shape) > _MAX_DIMENSIONS:
            raise location.error("this list is too large; write {shape: [...], values: 0} to repeat one value")
        shape.append(len(rows[0]))
        level = [item for row in rows for item in row]
    return Sample([item.value for item in level], shape)


def _number(node: yaml.Node) -> int | float | yaml.Node:
    """The node itself if it is no number."""
    if not isinstance(node, yaml.ScalarNode):
        return node
    text = node.value.strip().lower().replace(".inf", "inf")
    with contextlib.suppress(ValueError):
        return int(text, 16 if text.startswith("0x") else 10)
    with contextlib.suppress(ValueError):
        if not math.isnan(number := float(text)):
            return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return node


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return f"'{node.value[:80]}'"
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
