import ast
from pathlib import Path

from trimaran import control
from trimaran.control.revision import Instance, Revision
from trimaran.control.state import State

MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
FIELDS = {
    "state": {*State.__struct_fields__, *vars(State())} - {"on_change"},
    "revision": Revision.__struct_fields__,
    "candidate": Revision.__struct_fields__,
    "instance": Instance.__struct_fields__,
    "each": (*Revision.__struct_fields__, *Instance.__struct_fields__),
}


def edits(source):
    """The fields that it edits, on anything that is named as one of `FIELDS` is."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in MUTATORS:
            target = node.func.value
        else:
            continue
        if isinstance(target, ast.Attribute):
            owner = ast.unparse(target.value).rpartition(".")[2].lstrip("_")
            if target.attr in FIELDS.get(owner, ()):
                yield ast.unparse(target)


def test_only_the_state_s_own_methods_edit_it():
    assert len(list(edits("self._state.totals[m] = 1; state.missing.add(m); instance.deaths += 1"))) == 3
    folder = Path(control.__file__).parent
    others = [file for file in folder.rglob("*.py") if file != folder / "state.py"]
    assert [(file.name, edit) for file in others for edit in edits(file.read_text())] == []
