"""Adds the table's flags to argparse, which only collects them. `options` parses and checks their values."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from trimaran.cli.flags.table import GROUPS, OLDER_SPELLINGS, UNSUPPORTED, Flag, Unsupported
from trimaran.model.options import ServerOptions

_SUMMARY_COLUMNS = 76


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model-repository DIR [FLAG ...]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(flags=())
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            _add(group, flag, flag.help + _default_remark(flag))

    group = parser.add_argument_group("Older spellings", _wrap(", ".join(flag.name for flag in OLDER_SPELLINGS)))
    for flag in OLDER_SPELLINGS:
        _add(group, flag)
    group = parser.add_argument_group("Triton's flags that are ignored, with a warning", _summary(UNSUPPORTED))
    for entry in UNSUPPORTED:
        _add(group, entry)
    _keep_unknown_arguments(parser)


class _Collect(argparse.Action):
    """Adds (full name, text) to `flags`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        text = "true" if self.nargs == 0 else value or ""
        namespace.flags = (*namespace.flags, (self.option_strings[0], text))


def _add(group: argparse._ArgumentGroup, flag: Flag | Unsupported, help: str = argparse.SUPPRESS) -> None:
    metavar, _, nargs = flag.form
    bare: dict[str, Any] = {} if nargs is None else {"nargs": nargs, "const": "true"}
    group.add_argument(flag.name, action=_Collect, dest="flags", metavar=metavar, help=help, **bare)


def _keep_unknown_arguments(parser: argparse.ArgumentParser) -> None:
    """A subcommand hands what it does not know up to the main parser, which cannot say what was meant."""
    parse = parser.parse_known_args

    def parse_all(args: Sequence[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments, unknown = parse(args, namespace)
        arguments.unknown_arguments = unknown
        return arguments, []

    parser.parse_known_args = parse_all  # type: ignore[method-assign, assignment]


def _default_remark(flag: Flag) -> str:
    default = attrgetter(flag.field)(ServerOptions()) if flag.field else flag.default
    if default is None or default == "":
        return ""
    return f" (default: {str(default).lower() if isinstance(default, bool) else default})"


def _summary(entries: Sequence[Unsupported]) -> str:
    names = defaultdict(list)
    for entry in entries:
        names[entry.reason].append(entry.name)
    return "\n".join(f"{_wrap(', '.join(names[reason]))}\n{_wrap(reason, indent='    ')}" for reason in names)


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _SUMMARY_COLUMNS, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
