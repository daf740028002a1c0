"""Finds the field that each token of a config.pbtxt belongs to, which protobuf's parser does not tell.

The text may be broken anywhere. Whether it is valid, and what it means, is for the parser alone to say.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trimaran.repository.config.location import FieldPath
from trimaran.wire.proto.model_config_pb2 import ModelConfig

PLACEHOLDER = r"\$\{[^}\n]*\}"
STRING = r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?"""
COMMENT = r"#.*"
_TOKEN = re.compile(rf"{COMMENT}|{STRING}|{PLACEHOLDER}|\{{\{{.*?\}}\}}|[\w.+-]+|\S")


class Token(NamedTuple):
    text: str
    line: int  # from 1, as is the column
    column: int
    path: FieldPath
    message: Any  # the descriptor of the message that the token is in; None inside an unknown field


@dataclass
class _OpenMessage:
    descriptor: Any
    path: FieldPath
    field_name: str = ""
    in_list: bool = False
    elements: Counter[str] = field(default_factory=Counter)

    @property
    def field_path(self) -> FieldPath:
        return (*self.path, self.field_name) if self.field_name else self.path

    def open_child(self) -> "_OpenMessage":
        known = self.descriptor and self.descriptor.fields_by_name.get(self.field_name)
        path = self.field_path
        if known and known.is_repeated:
            path = (*path, self.elements[self.field_name])
            self.elements[self.field_name] += 1
        return _OpenMessage(known and known.message_type, path)


def tokenize(text: str) -> Iterator[Token]:
    stack = [_OpenMessage(ModelConfig.DESCRIPTOR, ())]
    previous = ""
    for line_number, line in enumerate(text.split("\n"), 1):
        for match in _TOKEN.finditer(line):
            token, inner = match[0], stack[-1]
            if token.startswith("#"):
                break
            if token in ("{", "<"):
                stack.append(inner.open_child())
            elif token in ("}", ">") and len(stack) > 1:
                stack.pop()
            elif token in ("[", "]"):
                inner.in_list = token == "["
            elif token.isidentifier() and previous != ":" and not inner.in_list:
                inner.field_name = token
            previous = token
            yield Token(token, line_number, match.start() + 1, stack[-1].field_path, stack[-1].descriptor)


def field_lines(tokens: Iterable[Token]) -> dict[FieldPath, int]:
    """The line on which each field first appears. A map's entry can be looked up by its key."""
    lines: dict[FieldPath, int] = {}
    for token in tokens:
        if token.path[-1:] == ("key",) and token.text not in ("key", ":", ",", ";"):
            lines[*token.path[:-2], token.text.strip("\"'")] = token.line
        elif token.path:
            lines.setdefault(token.path, token.line)
    return lines
