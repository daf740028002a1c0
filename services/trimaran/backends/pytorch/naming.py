"""Which of a model's arguments and results each name in a config means."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

logger = logging.getLogger(__name__)

Route: TypeAlias = tuple[int | str, ...]  # the indices and keys that lead to a tensor inside tuples and dicts

_INDEXED = re.compile(r".*__([0-9]+)")
_SUBSCRIPTED = re.compile(r"(ARGS|KWARGS|RESULT)\[.*")


class NamingError(Exception):
    pass


class Port(NamedTuple):
    """One value that a model takes or gives."""

    names: tuple[str, ...]  # the first is the one that auto-complete writes
    needs_name: bool = False  # it lies in a dict, where the order of a config would be a guess


def leaves(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """Depth first. A list of strings is one leaf: it stands for a tensor of strings."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*route, key))
    elif isinstance(value, tuple) or (isinstance(value, list) and value and not isinstance(value[0], str)):
        for index, item in enumerate(value):
            yield from leaves(item, (*route, index))
    else:
        yield route, value


def input_ports(routes: Sequence[Route], argument_names: Sequence[str] = ()) -> list[Port]:
    """`routes` lead into (args, kwargs). `argument_names` are those of `forward`, where the file has kept them."""
    labels = [argument_names[int(r[1])] if argument_names and r[:-1] == (0,) else r[-1] for r in routes]
    subscripts = [_subscripted("KWARGS" if route[0] else "ARGS", route[1:]) for route in routes]
    return _ports("INPUT", routes, labels, subscripts)


def output_ports(routes: Sequence[Route]) -> list[Port]:
    labels = [route[-1] if route else 0 for route in routes]
    return _ports("OUTPUT", routes, labels, [_subscripted("RESULT", route) for route in routes])


def _ports(prefix: str, routes: Sequence[Route], labels: list[int | str], subscripts: list[str]) -> list[Port]:
    uses = Counter(labels)
    return [
        Port(
            (*([label] if isinstance(label, str) and uses[label] == 1 else []), f"{prefix}__{position}", subscript),
            needs_name=any(isinstance(step, str) for step in route),
        )
        for position, (route, label, subscript) in enumerate(zip(routes, labels, subscripts, strict=True))
    ]


def _subscripted(root: str, route: Route) -> str:
    return root + "".join(f"[{step}]" for step in route)


def match(role: str, names: Sequence[str], ports: Sequence[Port]) -> dict[str, int]:
    """The position of each name's port, by the first of Triton's conventions that all the names follow.

    They are: a port's own name, NAME__INDEX, and last the order of the config.
    """
    by_name = {name: position for position, port in enumerate(ports) for name in port.names}
    if all(name in by_name for name in names):
        return _distinct(role, {name: by_name[name] for name in names})

    indexed = {name: int(found[1]) for name in names if (found := _INDEXED.fullmatch(name))}
    is_indexed = len(indexed) == len(names)
    is_ordered = not any(port.needs_name for port in ports) and not any(map(_SUBSCRIPTED.fullmatch, names))
    positions = indexed if is_indexed else {name: position for position, name in enumerate(names)}
    for name, position in positions.items():
        if position >= len(ports) if is_indexed or is_ordered else name not in by_name:
            allowed = ", ".join(port.names[0] for port in ports)
            raise NamingError(f"unexpected inference {role} '{name}', allowed {role}s are: {allowed}")
        if not is_indexed and by_name.get(name, indexed.get(name, position)) != position:
            logger.warning(
                "%s '%s' is taken as the model's %s %d, by the config's order, as the names follow no one convention",
                *(role, name, role, position),
            )
    return _distinct(role, positions)


def _distinct(role: str, positions: dict[str, int]) -> dict[str, int]:
    first_names: dict[int, str] = {}
    for name, position in positions.items():
        if (first := first_names.setdefault(position, name)) != name:
            raise NamingError(f"{role}s '{first}' and '{name}' both mean the model's {role} {position}: keep one")
    return positions
