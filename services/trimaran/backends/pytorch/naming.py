"""Which of a model's arguments and results each name in a config means."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

TreePath: TypeAlias = tuple[int | str, ...]  # the indices and keys that lead to a tensor inside tuples and dicts

_INDEXED = re.compile(r".*__([0-9]+)")
_SUBSCRIPTED = re.compile(r"(ARGS|KWARGS|RESULT)\[.*")


class NamingError(Exception):
    pass


class _Field(int):
    """An index into a named tuple."""

    name: str

    def __new__(cls, index: int, name: str) -> "_Field":
        field = super().__new__(cls, index)
        field.name = name
        return field


class Port(NamedTuple):
    """One value that a model takes or gives."""

    names: tuple[str, ...]  # the first is the one that auto-complete writes
    needs_name: bool = False  # it lies in a dict, where the order of a config would be a guess


def leaves(value: Any, tree_path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Depth first. A list of strings is one leaf: it stands for a tensor of strings."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*tree_path, key))
    elif isinstance(value, tuple) or (isinstance(value, list) and value and not isinstance(value[0], str)):
        fields = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from leaves(item, (*tree_path, _Field(index, fields[index]) if fields else index))
    else:
        yield tree_path, value


def input_ports(tree_paths: Sequence[TreePath], argument_names: Sequence[str] = ()) -> list[Port]:
    """`tree_paths` lead into (args, kwargs). `argument_names` are those of `forward`, where the file has kept them."""
    labels = [argument_names[int(r[1])] if argument_names and r[:-1] == (0,) else r[-1] for r in tree_paths]
    subscripts = [_subscripted("KWARGS" if tree_path[0] else "ARGS", tree_path[1:]) for tree_path in tree_paths]
    return _ports("INPUT", tree_paths, labels, subscripts)


def output_ports(tree_paths: Sequence[TreePath]) -> list[Port]:
    labels = [tree_path[-1] if tree_path else 0 for tree_path in tree_paths]
    return _ports("OUTPUT", tree_paths, labels, [_subscripted("RESULT", tree_path) for tree_path in tree_paths])


def _ports(prefix: str, tree_paths: Sequence[TreePath], labels: list[int | str], subscripts: list[str]) -> list[Port]:
    uses = Counter(label.name if isinstance(label, _Field) else label for label in labels)
    ports = []
    for position, (tree_path, label, subscript) in enumerate(zip(tree_paths, labels, subscripts, strict=True)):
        names = [f"{prefix}__{position}", subscript]
        if isinstance(label, str) and uses[label] == 1:
            names.insert(0, label)
        elif isinstance(label, _Field) and uses[label.name] == 1:
            names.append(label.name)
        ports.append(Port(tuple(names), needs_name=any(isinstance(step, str) for step in tree_path)))
    return ports


def _subscripted(root: str, tree_path: TreePath) -> str:
    return root + "".join(f"[{step}]" for step in tree_path)


def match(role: str, names: Sequence[str], ports: Sequence[Port]) -> dict[str, int]:
    """The position of each name's port: by the port's own name, or else by NAME__INDEX.

    If some name is neither, the order of the config counts, unless it goes against another name.
    """
    by_name = {name: position for position, port in enumerate(ports) for name in port.names}
    meant = {name: int(found[1]) for name in names if (found := _INDEXED.fullmatch(name))}
    meant |= {name: by_name[name] for name in names if name in by_name}
    is_named = all(name in meant for name in names)
    is_ordered = not any(port.needs_name for port in ports) and not any(map(_SUBSCRIPTED.fullmatch, names))
    positions = {name: meant[name] if is_named else position for position, name in enumerate(names)}
    allowed = f"allowed {role}s are: {', '.join(port.names[0] for port in ports)}"
    for name, position in positions.items():
        if position >= len(ports) if is_named or is_ordered else name not in by_name:
            raise NamingError(f"unexpected inference {role} '{name}', {allowed}")
    for name, position in positions.items():
        if meant.get(name, position) != position:
            unknown = next(each for each in names if each not in meant)
            raise NamingError(
                f"{role} '{name}' is the model's {role} {meant[name]} by its name, but {position} by the config's "
                f"order, which counts because the model has no '{unknown}': reorder or rename them; {allowed}"
            )
    return _distinct(role, positions)


def _distinct(role: str, positions: dict[str, int]) -> dict[str, int]:
    first_names: dict[int, str] = {}
    for name, position in positions.items():
        if (first := first_names.setdefault(position, name)) != name:
            raise NamingError(f"{role}s '{first}' and '{name}' both mean the model's {role} {position}: keep one")
    return positions
