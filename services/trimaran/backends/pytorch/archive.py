"""What the two forms in a `.pt2` file share: a fixed call, whose tensors the config can be checked against."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from trimaran.backends.config import model_inputs, model_outputs
from trimaran.backends.interface import Config, Model
from trimaran.backends.pytorch.naming import Port, TreePath, leaves, match
from trimaran.backends.pytorch.program import Program, match_inputs
from trimaran.backends.signature import DeclaredTensor, FileSignature
from trimaran.model.datatypes import from_config_name


class Archive(Program):
    inputs: list[Port]
    outputs: list[Port]
    # One for each port, None where the protocol cannot carry it. The whole list is None if the file does not say.
    input_tensors: Sequence[DeclaredTensor | None] | None = None
    output_tensors: Sequence[DeclaredTensor | None] | None = None
    max_rows: float = math.inf  # the bound that the export has put on a variable first dimension

    def bind(self, names: Sequence[str], datatypes: Mapping[str, str]) -> None:
        positions = match_inputs(names, self.inputs, range(len(self.inputs)))
        self.required_inputs = self.input_order = sorted(positions, key=positions.__getitem__)

    def signature(self, model: Model, config: Config) -> FileSignature:
        """Under the names that the config has for the tensors. Where the file is silent, the config is believed."""
        given = {"input": {tensor["name"]: tensor for tensor in config["input"]}, "output": model_outputs(config)}

        def named(
            role: str, names: list[str], ports: list[Port], tensors: Sequence[DeclaredTensor | None] | None
        ) -> dict[str, DeclaredTensor]:
            by_position = {position: name for name, position in match(role, names, ports).items()}
            if tensors is None:
                types = {name: from_config_name(tensor["data_type"]) for name, tensor in given[role].items()}
                return {name: DeclaredTensor(types.get(name, ""), (), has_rank=False) for name in names}
            return {
                by_position.get(position, port.names[0]): tensor
                for position, (port, tensor) in enumerate(zip(ports, tensors, strict=True))
                if tensor
            }

        return FileSignature(
            model,
            named("input", model_inputs(config), self.inputs, self.input_tensors),
            named("output", list(given["output"]), self.outputs, self.output_tensors),
        )


def tree_paths_of(spec: Any) -> list[TreePath]:
    """To each leaf of a pytree spec, in its own order."""
    slots = pytree.tree_unflatten(range(spec.num_leaves), spec)
    tree_paths = {slot: tree_path for tree_path, slot in leaves(slots) if isinstance(slot, int)}
    if len(tree_paths) < spec.num_leaves:
        raise ValueError("its inputs and outputs must be tensors, alone or in tuples, lists and dicts")
    return [tree_paths[slot] for slot in range(spec.num_leaves)]
