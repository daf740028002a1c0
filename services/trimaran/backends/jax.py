"""Functions serialised by `jax.export`. XLA compiles one the first time that it meets each set of shapes."""

import os
from collections.abc import Sequence
from typing import Any

import flatbuffers  # noqa: F401 (JAX imports it only once it reads a file, too late to name the missing extra)
import jax
import numpy as np

from trimaran.backends.batched import BatchedBackend, require_inputs
from trimaran.backends.interface import Config, Instance
from trimaran.backends.parameters import load_error, model_path
from trimaran.backends.signature import DeclaredTensor, FileSignature
from trimaran.model.datatypes import datatype_of
from trimaran.model.errors import internal, invalid
from trimaran.model.tensor import Array

_PLATFORMS = {"CPU": "cpu", "GPU": "cuda"}


class JaxBackend(BatchedBackend):
    def complete_config(self, config: Config) -> Config:
        return self._signature(self._read(config)).complete(config)

    def load_runtime(self, config: Config, instance: Instance) -> None:
        exported = self._read(config)
        signature = self._signature(exported)
        self.agree_with(signature, config)
        self._input_names = list(signature.inputs)
        self._output_positions = {name: position for position, name in enumerate(signature.outputs)}

        def call(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(exported.in_tree, leaves)
            return jax.tree.leaves(exported.call(*args, **kwargs))

        self._device = self._claim_device(exported, instance)
        self._call = jax.jit(call)

    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        require_inputs(self._input_names, inputs)
        try:
            with jax.default_device(self._device):
                outputs = self._call(*[inputs[name] for name in self._input_names])
            return [np.asarray(outputs[self._output_positions[name]]) for name in output_names]
        except (TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
            # The first two are raised while tracing, for shapes that the export does not allow.
            report = internal if isinstance(error, jax.errors.JaxRuntimeError) else invalid
            raise report(f"JAX error in model '{self.model.name}': {error}") from None

    def _read(self, config: Config) -> jax.export.Exported:
        path = model_path(self.model, config, "model.jax")
        jax.config.update("jax_enable_x64", True)  # or 64-bit tensors are silently narrowed
        try:
            return jax.export.deserialize(bytearray(path.read_bytes()))
        except Exception as error:  # a damaged flatbuffer fails in any way
            raise load_error(
                self.model,
                f"'{path.name}' is not a whole result of jax.export.export(...).serialize() that JAX "
                f"{jax.__version__} can read: {type(error).__name__}: {error}",
            ) from None

    def _claim_device(self, exported: jax.export.Exported, instance: Instance) -> Any:
        """The settings are read when JAX first looks for devices, which is here."""
        platform = _PLATFORMS.get(instance.kind)
        if platform is None or exported.nr_devices != 1:
            raise load_error(self.model, "a JAX model runs on one device: export it so, and use KIND_CPU or KIND_GPU")
        if platform not in exported.platforms:
            raise load_error(
                self.model,
                f"it was exported for {', '.join(exported.platforms)} and this instance is KIND_{instance.kind}: "
                "change instance_group, or export it with platforms=('cpu', 'cuda')",
            )
        os.environ["PJRT_NPROC"] = str(instance.threads)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of the GPU
        jax.config.update("jax_platforms", platform)
        try:
            return jax.devices(platform)[instance.device_id if instance.kind == "GPU" else 0]
        except (RuntimeError, AssertionError) as error:  # the second, if it skips the only platform
            raise load_error(
                self.model, f'JAX cannot use the GPU: run `pip install "jax[cuda13]"`, or use KIND_CPU. {error}'
            ) from None

    def _signature(self, exported: jax.export.Exported) -> FileSignature:
        return FileSignature(
            self.model,
            self._declare("INPUT", exported.in_tree, exported.in_avals),
            self._declare("OUTPUT", exported.out_tree, exported.out_avals),
        )

    def _declare(self, role: str, tree: Any, values: Sequence[Any]) -> dict[str, DeclaredTensor]:
        """In the order of the tree's leaves."""
        tensors = {}
        for path, position in jax.tree.leaves_with_path(jax.tree.unflatten(tree, range(len(values)))):
            name, value = _key_name(path) or f"{role}__{position}", values[position]
            if name in tensors:
                raise load_error(self.model, f"two {role.lower()}s are named '{name}': give them different keys")
            try:
                datatype = datatype_of(np.dtype(value.dtype))
            except TypeError:
                raise load_error(self.model, f"'{name}' is {value.dtype}, which the protocol cannot carry") from None
            tensors[name] = DeclaredTensor.symbolic(datatype, value.shape)
        return tensors


def _key_name(path: Sequence[Any]) -> str:
    """The path to a leaf from its first keyword or dict key on, such as "boxes.0"; empty if it has none."""
    for start, step in enumerate(path):
        if not isinstance(step, jax.tree_util.SequenceKey):
            return str(jax.tree_util.keystr(tuple(path[start:]), simple=True, separator="."))
    return ""
