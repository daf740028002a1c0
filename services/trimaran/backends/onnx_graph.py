"""What ONNX Runtime does not tell about a model, read from its file without the `onnx` package or the weights."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

_Bytes: TypeAlias = mmap.mmap | bytes
_Span: TypeAlias = tuple[int, int]

# Field numbers in onnx.proto.
_MODEL_GRAPH, _MODEL_FUNCTION, _FUNCTION_NODE = 7, 25, 7
_GRAPH_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_GRAPH, _ATTRIBUTE_INTS, _ATTRIBUTE_STRINGS = 6, 8, 9
_VALUE_NAME, _VALUE_TYPE, _TYPE_TENSOR, _TENSOR_SHAPE = 1, 2, 1, 2

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


@dataclass
class GraphFacts:
    operators: set[str] = field(default_factory=set)
    unranked: set[str] = field(default_factory=set)  # inputs and outputs, which the runtime shows as scalars
    class_labels: dict[str, list[int | str]] = field(default_factory=dict)  # by the name of a ZipMap's result


def read_graph(path: Path) -> GraphFacts:
    """For a file that the runtime has accepted. One in its own format, which is not protobuf, tells nothing."""
    facts = GraphFacts()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        whole = (0, len(data))
        with suppress(LookupError, ValueError):
            for function in _find(data, whole, _MODEL_FUNCTION):
                _read_nodes(data, _find(data, function, _FUNCTION_NODE), facts)
            for graph in _find(data, whole, _MODEL_GRAPH):
                _read_nodes(data, _find(data, graph, _GRAPH_NODE), facts)
                for value in (*_find(data, graph, _GRAPH_INPUT), *_find(data, graph, _GRAPH_OUTPUT)):
                    tensors = _find(data, value, _VALUE_TYPE, _TYPE_TENSOR)
                    if tensors and not _find(data, tensors[0], _TENSOR_SHAPE):
                        facts.unranked.update(_texts(data, value, _VALUE_NAME))
    return facts


def _read_nodes(data: _Bytes, nodes: list[_Span], facts: GraphFacts) -> None:
    for node in nodes:
        [operator] = _texts(data, node, _NODE_OPERATOR)
        facts.operators.add(operator)
        if operator in ("If", "Loop", "Scan"):
            _read_nodes(data, _find(data, node, _NODE_ATTRIBUTE, _ATTRIBUTE_GRAPH, _GRAPH_NODE), facts)
        elif operator == "ZipMap":
            labels: list[int | str] = []
            for attribute in _find(data, node, _NODE_ATTRIBUTE):
                labels += _texts(data, attribute, _ATTRIBUTE_STRINGS)
                for start, end in _find(data, attribute, _ATTRIBUTE_INTS):
                    labels += _signed_numbers(data, start, end)
            facts.class_labels[_texts(data, node, _NODE_OUTPUT)[0]] = labels
        elif operator == "Identity" and (source := _texts(data, node, _NODE_INPUT)[0]) in facts.class_labels:
            facts.class_labels[_texts(data, node, _NODE_OUTPUT)[0]] = facts.class_labels[source]


def _texts(data: _Bytes, message: _Span, number: int) -> list[str]:
    return [data[start:end].decode(errors="replace") for start, end in _find(data, message, number)]


def _find(data: _Bytes, message: _Span, *numbers: int) -> list[_Span]:
    """The bytes of each value at the end of a path of field numbers."""
    spans = [message]
    for wanted in numbers:
        spans = [value for span in spans for number, value in _fields(data, *span) if number == wanted]
    return spans


def _fields(data: _Bytes, position: int, end: int) -> Iterator[tuple[int, _Span]]:
    while position < end:
        key, start = _varint(data, position)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            position = _varint(data, start)[1]
        elif wire_type == _DELIMITED:
            size, start = _varint(data, start)
            position = start + size
        else:
            position = start + _FIXED_BYTES[wire_type]
        yield number, (start, position)


def _signed_numbers(data: _Bytes, position: int, end: int) -> Iterator[int]:
    while position < end:
        number, position = _varint(data, position)
        yield number - 2**64 if number >= 2**63 else number


def _varint(data: _Bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = shift = 0
    while True:
        byte = data[position]
        number, shift, position = number | (byte & 0x7F) << shift, shift + 7, position + 1
        if byte < 0x80:
            return number, position
