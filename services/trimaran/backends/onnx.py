"""ONNX Runtime on the CPU."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trimaran.backends.batched import BatchedBackend
from trimaran.backends.interface import Config, Instance
from trimaran.backends.signature import Declared, FileSignature, model_dims
from trimaran.model.datatypes import ELEMENT_BYTES, numpy_dtype
from trimaran.model.errors import internal, invalid
from trimaran.model.tensor import Array

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

_DEFAULT_FILENAME = "model.onnx"
_DEFAULT_MAX_BATCH_SIZE = 4
_ONNX_BFLOAT16 = 16
_LOG_ERRORS_ONLY = 3
_LOG_FATAL_ONLY = 4
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"

_DATATYPES = {name.lower(): name for name in ELEMENT_BYTES if "INT" in name} | {
    "bool": "BOOL",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float": "FP32",
    "double": "FP64",
    "string": "BYTES",
}

# By `optimization.graph.level`. Any other level turns everything on.
_OPTIMIZATION_LEVELS = {
    -1: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
}

# A spinning thread takes its core from the gateway, the scheduler and other instances. A model that has cores to
# itself may turn spinning on in its parameters, and it still stops between runs.
_SESSION_DEFAULTS = {
    "session.intra_op.allow_spinning": "0",
    "session.inter_op.allow_spinning": "0",
    "session.force_spinning_stop": "1",
}


class OnnxBackend(BatchedBackend):
    def complete_config(self, config: Config) -> Config:
        options = onnxruntime.SessionOptions()  # enough to read the signature
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = _LOG_ERRORS_ONLY
        options.add_session_config_entry("session.disable_prepacking", "1")
        default_max_batch_size = self._count(
            self.model.backend_options, "default-max-batch-size", _DEFAULT_MAX_BATCH_SIZE
        )
        return self._signature(self._open(config, options)).complete(config, default_max_batch_size)

    def load_runtime(self, config: Config, instance: Instance) -> None:
        if instance.kind == "GPU":
            raise invalid(f"the onnxruntime backend runs on the CPU only: give model '{self.model.name}' KIND_CPU")
        settings = {
            **self.model.backend_options,
            **{key: value["string_value"] for key, value in config.get("parameters", {}).items()},
        }
        self._session = self._open(config, self._session_options(config, settings, instance.threads))
        signature = self._signature(self._session)
        signature.check(config)

        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _LOG_FATAL_ONLY  # a failed run is raised, and reported from there
        if _ARENA_SHRINKAGE in settings:
            self._run_options.add_run_config_entry(_ARENA_SHRINKAGE, settings[_ARENA_SHRINKAGE])
        self._string_inputs = {name for name, tensor in signature.inputs.items() if tensor.datatype == "BYTES"}
        self._scalar_inputs = {name for name in _one_element(config, "input") if not signature.inputs[name].shape}
        self._one_element_outputs = _one_element(config, "output")
        self._uses_bfloat16 = any(
            tensor.datatype == "BF16" for tensor in (*signature.inputs.values(), *signature.outputs.values())
        )

    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        for name in self._string_inputs.intersection(inputs):
            inputs[name] = _as_text(name, inputs[name])
        for name in self._scalar_inputs.intersection(inputs):
            inputs[name] = inputs[name].reshape(())
        try:
            if self._uses_bfloat16:
                values = {name: _to_value(array) for name, array in inputs.items()}
                arrays = list(
                    map(_from_value, self._session.run_with_ort_values(output_names, values, self._run_options))
                )
            else:
                arrays = self._session.run(output_names, inputs, self._run_options)
        except Exception as error:  # ONNX Runtime's errors share no base class
            report = invalid if isinstance(error, InvalidArgument) else internal
            raise report(f"onnx runtime error in model '{self.model.name}': {error}") from None
        return [
            array.reshape(1) if name in self._one_element_outputs and not array.ndim else array
            for name, array in zip(output_names, arrays, strict=False)  # with no names, every output comes back
        ]

    def close(self) -> None:
        self._session = None

    def _open(self, config: Config, options: Any) -> Any:
        path = self._path(config)
        try:
            for library in config.get("model_operations", {}).get("op_library_filename", ()):
                options.register_custom_ops_library(library)
            return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise invalid(f"onnx runtime error: unable to load model '{self.model.name}': {error}") from None

    def _path(self, config: Config) -> Path:
        path: Path = (
            self.model.folder / str(self.model.version) / (config.get("default_model_filename") or _DEFAULT_FILENAME)
        )
        if path.is_dir():  # a model in several files
            path /= _DEFAULT_FILENAME
        if not path.is_file():
            raise invalid(
                f"unable to find '{path.relative_to(self.model.folder)}' for model '{self.model.name}': "
                "add the file, or name another one in default_model_filename"
            )
        return path

    def _session_options(self, config: Config, settings: dict[str, str], threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        # ONNX Runtime takes 0 to mean every core of the host, whatever the container's limit.
        options.intra_op_num_threads = self._count(settings, "intra_op_thread_count", 0) or threads
        options.inter_op_num_threads = self._count(settings, "inter_op_thread_count", 0) or threads
        if self._switch(settings, "execution_mode", False):
            options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.enable_cpu_mem_arena = self._switch(settings, "enable_mem_arena", True)
        options.enable_mem_pattern = self._switch(settings, "enable_mem_pattern", True)
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        options.graph_optimization_level = _OPTIMIZATION_LEVELS.get(
            level, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        )
        for key, value in (_SESSION_DEFAULTS | settings).items():
            if key.startswith("session."):
                options.add_session_config_entry(key, value)
        return options

    def _count(self, settings: Mapping[str, str], key: str, default: int) -> int:
        text = settings.get(key, str(default)).strip()
        if not text.isdecimal():
            raise invalid(f"{key} of model '{self.model.name}' must be a whole number, 0 or more, not '{text}'")
        return int(text)

    def _switch(self, settings: Mapping[str, str], key: str, default: bool) -> bool:
        text = settings.get(key, str(default)).strip().lower()
        if text not in ("0", "1", "false", "true"):
            raise invalid(f"{key} of model '{self.model.name}' must be 0 or 1, not '{text}'")
        return text in ("1", "true")

    def _signature(self, session: Any) -> FileSignature:
        inputs = {}
        for nodes, has_default in ((session.get_inputs(), False), (session.get_overridable_initializers(), True)):
            for node in nodes:
                if declared := _declared(node, has_default):
                    inputs[node.name] = declared
                elif not has_default:
                    raise invalid(
                        f"unable to load model '{self.model.name}', input '{node.name}' is a {node.type}, which the "
                        "protocol cannot carry: export the model with tensor inputs"
                    )
        # Outputs of other kinds, such as scikit-learn's list of maps, cannot be served; the rest can.
        outputs = {node.name: declared for node in session.get_outputs() if (declared := _declared(node, False))}
        return FileSignature(self.model.name, inputs, outputs)


def _declared(node: Any, has_default: bool) -> Declared | None:
    optional = node.type.startswith("optional(")
    datatype = _DATATYPES.get(node.type.removeprefix("optional(").removeprefix("tensor(").rstrip(")"))
    if datatype is None:
        return None
    return Declared(
        datatype, tuple(size if isinstance(size, int) else -1 for size in node.shape), optional or has_default
    )


def _one_element(config: Config, role: str) -> set[str]:
    """The tensors with dims [1] and no batch, which is how a config without `reshape` writes a scalar."""
    if config["max_batch_size"]:
        return set()
    return {tensor["name"] for tensor in config[role] if model_dims(tensor) == [1]}


def _as_text(name: str, strings: Array) -> Array:
    """ONNX Runtime would read a bytes element as its repr."""
    try:
        return np.array([string.decode() for string in strings.flat], dtype=object).reshape(strings.shape)
    except UnicodeDecodeError as error:
        raise invalid(f"input '{name}' must hold UTF-8 text, as every ONNX string does: {error}") from None


def _to_value(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, numpy_dtype("BF16")).reshape(value.shape())
