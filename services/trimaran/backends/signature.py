"""Completes and checks a config against the tensors that a model's file declares."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trimaran.backends.config import TensorConfig, batch_outputs, model_dims, model_inputs, model_outputs, ragged_inputs
from trimaran.backends.interface import Config, Model
from trimaran.backends.parameters import Parameters, load_error
from trimaran.model.batch_axis import WHOLE_REQUESTS, WRITTEN_ZERO, has_batcher
from trimaran.model.datatypes import to_config_name
from trimaran.model.errors import ServingError
from trimaran.model.tensor import Shape, format_shape

# A `first_axis` that the file does not name, in a graph with an operator whose result's size depends on values.
DATA_DEPENDENT = "a size that may depend on the data"


class DeclaredTensor(NamedTuple):
    datatype: str
    shape: Shape  # -1 for a variable dimension; empty for a scalar, and when the file does not give the rank
    optional: bool = False
    has_rank: bool = True  # False where the runtime can tell an unknown rank from a scalar, and it is unknown
    first_axis: str = ""  # what the file calls it, where that tells one variable size from another

    @classmethod
    def symbolic(cls, datatype: str, sizes: Sequence[object]) -> "DeclaredTensor":
        """From sizes that are each an int, or a symbol for a variable one."""
        shape = tuple(size if isinstance(size, int) else -1 for size in sizes)
        return cls(datatype, shape, first_axis=str(sizes[0]) if shape[:1] == (-1,) else "")


@dataclass(frozen=True)
class FileSignature:
    model: Model
    inputs: Mapping[str, DeclaredTensor]
    outputs: Mapping[str, DeclaredTensor]
    other_outputs: Mapping[str, str] = field(default_factory=dict)  # the type of each that is not a tensor

    def complete(self, config: Config, batch_size: int | None = None, *, has_independent_rows: bool = False) -> Config:
        """Adds what is missing and changes nothing that is given. `batch_size` replaces default-max-batch-size.

        No file says that a row's answer is free of the other rows, so only a runtime that knows it gets a batcher.
        """
        if batch_size is None:
            batch_size = Parameters(self.model, config).default_max_batch_size
        config = copy.deepcopy(config)
        config["input"] += [{"name": name} for name in self._missing_inputs(config)]
        if not config["output"]:
            state_outputs = model_outputs(config)
            config["output"] = [
                {"name": name} for name in (*self.outputs, *self.other_outputs) if name not in state_outputs
            ]

        problem = self._batch_axis_problem(config)
        if config["max_batch_size"] and problem:
            raise self._error(problem)
        is_unset = not config["max_batch_size"] and WRITTEN_ZERO not in config.get("parameters", {})
        if is_unset and not problem and self._can_batch(config):
            config["max_batch_size"] = batch_size
        if not has_batcher(config):
            if has_independent_rows and config["max_batch_size"] > 1:
                config["dynamic_batching"] = {}
            elif is_unset and config["max_batch_size"]:
                config.setdefault("parameters", {})[WHOLE_REQUESTS] = {"string_value": "true"}

        for role, tensor, declared in self._configured(config):
            if tensor.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
                tensor["data_type"] = to_config_name(declared.datatype)
            if not tensor.get("dims"):
                tensor.update(self._dims(role, tensor["name"], declared, config["max_batch_size"]))
        return config

    def check(self, config: Config) -> None:
        if missing := self._missing_inputs(config):
            raise self._error(f"the model needs input '{missing[0]}': add it to the configuration")
        for name in model_inputs(config):
            self._declared("input", name)
        for name in model_outputs(config):
            self._declared("output", name)

        # In a ragged batch, these tensors' dims describe one request and not what the model sees.
        flat = {"input": ragged_inputs(config), "output": set(batch_outputs(config))}
        for role, tensor, declared in self._configured(config):
            if tensor["data_type"] != to_config_name(declared.datatype):
                raise self._error(
                    f"configuration expects datatype {tensor['data_type']} for {role} '{tensor['name']}', "
                    f"model provides {to_config_name(declared.datatype)}"
                )
            if not (config["max_batch_size"] and tensor["name"] in flat[role]):
                self._check_shape(role, tensor, declared, config["max_batch_size"])
            elif role == "input" and declared.shape not in ((), (-1,)):
                raise self._error(
                    f"ragged input '{tensor['name']}' reaches the model with shape [-1], "
                    f"but the model expects {format_shape(declared.shape)}"
                )

    def scalars(self, config: Config, role: str) -> set[str]:
        """The model's scalars that the config gives dims [1], which is how one without `reshape` writes them."""
        return {
            tensor["name"]
            for found_role, tensor, declared in self._configured(config)
            if found_role == role and declared.has_rank and not declared.shape and model_dims(tensor) == [1]
        }

    def _dims(self, role: str, name: str, declared: DeclaredTensor, max_batch_size: int) -> TensorConfig:
        if not declared.has_rank:
            if role == "output":  # whose shape reaches the client as it is, whatever its dims
                return {"dims": [-1]}
            raise self._error(f"the model does not give the rank of {role} '{name}': write its dims")
        shape = [size or -1 for size in declared.shape]  # dims cannot hold a 0
        if not max_batch_size:
            return {"dims": shape or [1]}
        if not declared.shape:
            raise self._error(
                f"the configuration has max_batch_size {max_batch_size}, but the model does not support batching: "
                f"{role} '{name}' is a scalar; set max_batch_size to 0"
            )
        self._check_batch_dimension(role, name, declared, max_batch_size)
        return {"dims": shape[1:]} if shape[1:] else {"dims": [1], "reshape": {"shape": []}}

    def _can_batch(self, config: Config) -> bool:
        # Dims as long as the model's shape spell the first dimension out, so it is not meant as the batch.
        return all(
            found.shape[:1] == (-1,) and not (tensor.get("dims") and len(model_dims(tensor)) == len(found.shape))
            for _, tensor, found in self._configured(config)
        )

    def _batch_axis_problem(self, config: Config) -> str:
        """Why the file's first axes may not be one and the same. Dims that are written settle it for their tensor."""
        tensors = self._configured(config)
        if config.get("batch_output") or ragged_inputs(config):
            return ""
        batch = next((found.first_axis for role, _, found in tensors if role == "input" and found.first_axis), "")
        for role, tensor, found in tensors:
            if not tensor.get("dims") and found.shape[:1] in ((), (-1,)) and found.first_axis not in ("", batch):
                axis = found.first_axis if found.first_axis == DATA_DEPENDENT else f"'{found.first_axis}'"
                return (
                    f"the first dimension of {role} '{tensor['name']}' is {axis}, so cutting it by rows could give "
                    "one request another's values: set max_batch_size to 0, or, if it is the batch, write its dims"
                )
        return ""

    def _missing_inputs(self, config: Config) -> list[str]:
        given = model_inputs(config)
        return [name for name, declared in self.inputs.items() if name not in given and not declared.optional]

    def _configured(self, config: Config) -> list[tuple[str, TensorConfig, DeclaredTensor]]:
        return [
            (role, tensor, self._declared(role, tensor["name"]))
            for role in ("input", "output")
            for tensor in config[role]
        ]

    def _declared(self, role: str, name: str) -> DeclaredTensor:
        tensors = self.inputs if role == "input" else self.outputs
        if role == "output" and name in self.other_outputs:
            raise self._error(
                f"output '{name}' is a {self.other_outputs[name]}, which the protocol cannot carry: export the model "
                f"with tensor outputs, or list only the others in config.pbtxt ({', '.join(tensors) or 'it has none'})"
            )
        if name not in tensors:
            raise self._error(f"unexpected inference {role} '{name}', allowed {role}s are: {', '.join(tensors)}")
        return tensors[name]

    def _check_batch_dimension(self, role: str, name: str, declared: DeclaredTensor, max_batch_size: int) -> None:
        if (
            max_batch_size
            and declared.shape
            and declared.shape[0] != -1
            and (declared.shape[0], max_batch_size) != (1, 1)
        ):
            raise self._error(
                f"the configuration has max_batch_size {max_batch_size}, but the model does not support batching: the "
                f"first dimension of {role} '{name}', shape {format_shape(declared.shape)}, is fixed; "
                "set max_batch_size to 0, or export the model with a variable first dimension"
            )

    def _check_shape(self, role: str, tensor: TensorConfig, declared: DeclaredTensor, max_batch_size: int) -> None:
        self._check_batch_dimension(role, tensor["name"], declared, max_batch_size)
        dims = model_dims(tensor)
        shape = [-1, *dims] if max_batch_size else dims
        if not declared.shape or (
            len(shape) == len(declared.shape)
            and all(ours == theirs or -1 in (ours, theirs) for ours, theirs in zip(shape, declared.shape, strict=True))
        ):
            return
        raise self._error(
            f"tensor '{tensor['name']}': the model expects {len(declared.shape)} dimensions "
            f"(shape {format_shape(declared.shape)}) but the model configuration specifies {len(shape)} dimensions "
            f"(shape {format_shape(shape)})"
            + ("; max_batch_size adds the first one, so leave it out of dims" if max_batch_size else "")
        )

    def _error(self, problem: str) -> ServingError:
        return load_error(self.model, problem)
