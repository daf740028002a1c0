"""The file of --api-keys-file. Any text in it may be a key in the wrong place, so errors quote none of it."""

import re
from hashlib import sha256
from math import inf
from typing import NamedTuple

import yaml

from trimaran.gateway.access.callers import ROLES, Caller
from trimaran.gateway.access.rates import Rate
from trimaran.model.errors import ServingError, invalid

SHORTEST_KEY = 16
_EXAMPLE = "write `keys:` and under it `- {name: app, key: ..., roles: [infer]}`, or `keys: []` for none"


class Keys(NamedTuple):
    callers: dict[bytes, Caller]  # by the key's SHA-256
    rates: dict[str, Rate]  # by tenant
    lines_of_unused_rates: list[int]


def parse_keys(content: bytes) -> Keys:
    """Raises ServingError."""
    try:
        root = yaml.compose(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.reader.ReaderError:
        raise invalid("--api-keys-file: the file is not UTF-8, or has a control character; save it as UTF-8") from None
    except (yaml.YAMLError, RecursionError) as error:
        place = f"line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else "the file"
        fix = "indent with spaces, replace any no-break spaces, and quote a *"
        raise invalid(f"--api-keys-file: {place} is not valid YAML; {fix}") from None
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise invalid(f"--api-keys-file: the file lists nothing; {_EXAMPLE}")
    members = _members(root, "keys", "tenants")
    keys = Keys({}, {}, [])
    if "keys" in members and not isinstance(members["keys"], yaml.SequenceNode):
        raise _fault(members["keys"], f"expected a list; {_EXAMPLE}")
    for entry in members["keys"].value if "keys" in members else ():
        digest, caller = _key(entry)
        if keys.callers.setdefault(digest, caller) is not caller:
            raise _fault(entry, "an earlier entry has the same key; give each its own")
    if "tenants" in members:
        keys.rates.update({name: _rate(node) for name, node in _members(members["tenants"]).items()})
        used = {caller.tenant.casefold() for caller in keys.callers.values()}
        unused = (name for name, _ in members["tenants"].value if _text(name).casefold() not in used)
        keys.lines_of_unused_rates.extend(name.start_mark.line + 1 for name in unused)
    return keys


def _key(entry: yaml.Node) -> tuple[bytes, Caller]:
    members = _members(entry, "name", "key", "sha256", "tenant", "roles", "models")
    if "name" not in members or "roles" not in members or ("key" in members) == ("sha256" in members):
        raise _fault(entry, "an entry needs `name`, `roles`, and one of `key` and `sha256`")
    if "key" in members:
        if not re.fullmatch(f"[!-~]{{{SHORTEST_KEY},}}", key := _text(members["key"])):
            problem = f"a key is {SHORTEST_KEY} or more ASCII characters with no space"
            raise _fault(members["key"], f"{problem}; make one with `openssl rand -hex 32`")
        digest = sha256(key.encode()).digest()
    elif re.fullmatch("[0-9a-fA-F]{64}", written := _text(members["sha256"])):
        digest = bytes.fromhex(written)
    else:
        raise _fault(members["sha256"], 'expected 64 hexadecimal digits, as from `printf %s "$KEY" | sha256sum`')
    roles = _texts(members["roles"])
    if not roles or not ROLES.keys() >= set(roles):
        raise _fault(members["roles"], f"expected a list of roles, from {', '.join(ROLES)}")
    patterns = _texts(members["models"]) if "models" in members else ["*"]
    return digest, Caller(_text(members["name"]), _text(members.get("tenant", members["name"])), roles, patterns)


def _rate(entry: yaml.Node) -> Rate:
    members = _members(entry, "requests_per_s", "burst")
    if "requests_per_s" not in members:
        raise _fault(entry, "a tenant needs `requests_per_s`; 0 is no limit")
    requests_per_s = _number(members["requests_per_s"], least=0)
    return Rate(requests_per_s, _number(members["burst"], least=1) if "burst" in members else max(1, requests_per_s))


def _members(node: yaml.Node, *known: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _fault(node, f"expected NAME: VALUE pairs{', of ' if known else ''}{', '.join(known)}")
    members: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if known and _text(key) not in known:
            raise _fault(key, f"unknown field; the fields here are {', '.join(known)}")
        if _text(key) in members:
            raise _fault(key, "this field is given twice; keep one")
        members[_text(key)] = value
    return members


def _texts(node: yaml.Node) -> list[str]:
    return [_text(each) for each in (node.value if isinstance(node, yaml.SequenceNode) else [node])]


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
        raise _fault(node, "expected text that is not empty")
    return str(node.value).strip()


def _number(node: yaml.Node, least: int) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := _text(node)) or not least <= float(text) < inf:
        raise _fault(node, f"expected a number of {least} or more")
    return float(text)


def _fault(node: yaml.Node, problem: str) -> ServingError:
    return invalid(f"--api-keys-file: line {node.start_mark.line + 1}: {problem}")
