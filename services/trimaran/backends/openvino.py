"""OpenVINO on the CPU: its own IR, ONNX, and whatever else it can read."""

import logging
import os
import sys
from typing import Any

import numpy as np

from trimaran.backends.batched import BatchedBackend, require_inputs
from trimaran.backends.config import model_dims
from trimaran.backends.interface import Config, Instance
from trimaran.backends.parameters import Parameters, load_error, model_path
from trimaran.backends.signature import DATA_DEPENDENT, DeclaredTensor, FileSignature
from trimaran.model.datatypes import numpy_dtype
from trimaran.model.errors import internal, invalid
from trimaran.model.tensor import Array

# Importing OpenVINO reports the import to its maker. Older versions ignore the variable, but do without the package.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

from trimaran.backends.openvino_ranges import OverflowCheck  # noqa: E402

logger = logging.getLogger(__name__)

_DATATYPES = {
    **{f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bf16": "BF16",
    "boolean": "BOOL",
    "string": "BYTES",
}
_PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_DATA_DEPENDENT_OPERATIONS = {"MatrixNms", "MulticlassNms", "NonMaxSuppression", "NonZero", "Unique"}


class OpenVinoBackend(BatchedBackend):
    def complete_config(self, config: Config) -> Config:
        return self._signature(self._read(openvino.Core(), config), config).complete(config)

    def load_runtime(self, config: Config, instance: Instance) -> None:
        core = openvino.Core()
        properties = self._properties(Parameters(self.model, config), instance)
        graph = self._read(core, config)
        signature = self._signature(graph, config)
        self.agree_with(signature, config)
        for name, tensor in (*signature.inputs.items(), *signature.outputs.items()):
            if tensor.datatype == "FP64" and not instance.precision:
                raise load_error(
                    self.model,
                    f"'{name}' is FP64, which OpenVINO computes in 32 bits: serve the model with the onnxruntime "
                    "backend, or accept that with `precision: fp32` in trimaran.yaml",
                )
        self._inputs = {name: index for index, name in enumerate(_names(graph.inputs, config["input"]))}
        self._outputs = {name: index for index, name in enumerate(_names(graph.outputs, config["output"]))}
        self._ranges = OverflowCheck(self.model.name, graph)
        try:
            self._compiled = core.compile_model(graph, "CPU", properties)
        except RuntimeError as error:
            raise load_error(self.model, f"OpenVINO cannot compile it: {_cause(error)}") from None
        precision = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if precision != properties["INFERENCE_PRECISION_HINT"]:
            logger.warning(
                "model '%s' runs in %s, as this CPU lacks the precision asked for", self.model.name, precision
            )
        self._request = self._compiled.create_infer_request()
        self._has_state = bool(self._request.query_state())
        if self._has_state and "sequence_batching" in config:
            raise load_error(
                self.model,
                "its internal state is reset before each batch, so a sequence would lose it: convert the model with "
                "its state as inputs and outputs, and list those in sequence_batching's `state`",
            )

    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        require_inputs(self._inputs, inputs)  # or OpenVINO uses the last request's
        self._ranges.check_inputs(inputs)
        rows = None
        if self._fixed_rows:
            rows = len(next(iter(inputs.values())))
            inputs = {name: _pad(array, self._fixed_rows) for name, array in inputs.items()}
        try:
            if self._has_state:  # or one client's request would change another's answer
                self._request.reset_state()
            self._request.set_input_tensors({self._inputs[name]: _to_tensor(name, inputs[name]) for name in inputs})
            # Not `infer`: with one thread it swallows a failure, and leaves the last run's outputs in place.
            self._request.start_async()
            self._request.wait()
        except RuntimeError as error:
            raise internal(f"OpenVINO error in model '{self.model.name}': {_cause(error)}") from None
        self._ranges.check_run(self._request)
        arrays = [_from_tensor(self._request.get_output_tensor(self._outputs[name])) for name in output_names]
        return arrays if rows is None else [array[:rows] for array in arrays]

    def _properties(self, parameters: Parameters, instance: Instance) -> dict[str, Any]:
        parameters.choice("TARGET_DEVICE", ["CPU"])
        if parameters.text("NUM_STREAMS", "1") != "1" or parameters.text("PERFORMANCE_HINT", "LATENCY") != "LATENCY":
            logger.warning(
                "model '%s' runs without NUM_STREAMS and PERFORMANCE_HINT: each instance is one stream", self.model.name
            )
        # Left to itself, OpenVINO picks bfloat16 on some CPUs, and a model's answers depend on where it runs.
        precision = instance.precision or ("bf16" if parameters.switch("HINT_BF16", False) else "fp32")
        return {
            "INFERENCE_NUM_THREADS": parameters.count("INFERENCE_NUM_THREADS", 0) or instance.threads,
            "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_HYPER_THREADING": True,  # the budget counts logical CPUs, and OpenVINO would stop at the cores
            "ENABLE_CPU_PINNING": False,  # every instance would choose the same cores
        }

    def _read(self, core: Any, config: Config) -> Any:
        parameters = Parameters(self.model, config)
        path = model_path(self.model, config, "model.xml")
        try:
            if extension := parameters.text("CPU_EXTENSION_PATH"):
                core.add_extension(extension)
            graph = core.read_model(path)
        except RuntimeError as error:
            raise load_error(self.model, f"OpenVINO cannot read '{path.name}': {_cause(error)}") from None
        self._fit_shapes(graph, config, parameters)
        return graph

    def _fit_shapes(self, graph: Any, config: Config, parameters: Parameters) -> None:
        """Models are often converted with fixed shapes, which OpenVINO can change."""
        batch = [-1] if config["max_batch_size"] else []
        shapes = {index: port.partial_shape for index, port in enumerate(graph.inputs)}
        fixed = {
            index: shape
            for index, shape in shapes.items()
            if batch and shape.rank.is_static and len(shape) and shape[0].is_static
        }
        self._fixed_rows = 0  # if set, batches are padded to it
        if fixed and parameters.switch("SKIP_OV_DYNAMIC_BATCHSIZE", False):
            self._fixed_rows = min(shape[0].get_length() for shape in fixed.values())
            if self._fixed_rows < config["max_batch_size"]:
                raise load_error(self.model, f"its batch is fixed at {self._fixed_rows}: lower max_batch_size to that")
            return
        changes = {index: openvino.PartialShape([openvino.Dimension(), *list(s)[1:]]) for index, s in fixed.items()}
        if parameters.switch("RESHAPE_IO_LAYERS", False):
            dims = {tensor["name"]: model_dims(tensor) for tensor in config["input"] if tensor.get("dims")}
            for index, name in enumerate(_names(graph.inputs, config["input"])):
                if name in dims:
                    changes[index] = openvino.PartialShape(batch + dims[name])
        try:
            if changes:
                graph.reshape(changes)
        except RuntimeError as error:
            raise load_error(self.model, f"OpenVINO cannot give it the config's shapes: {_cause(error)}") from None

    def _signature(self, graph: Any, config: Config) -> FileSignature:
        is_data_dependent = any(
            operation.get_type_name() in _DATA_DEPENDENT_OPERATIONS for operation in graph.get_ops()
        )
        return FileSignature(
            self.model,
            self._declare(graph.inputs, config["input"]),
            self._declare(graph.outputs, config["output"], DATA_DEPENDENT if is_data_dependent else ""),
        )

    def _declare(self, ports: list[Any], configured: list[dict[str, Any]], axis: str = "") -> dict[str, DeclaredTensor]:
        tensors = {}
        for name, port in zip(_names(ports, configured), ports, strict=True):
            element, shape = port.element_type.get_type_name(), port.partial_shape
            if element not in _DATATYPES:
                raise load_error(self.model, f"'{name}' is {element}, which the protocol cannot carry")
            sizes = [size.get_length() if size.is_static else -1 for size in shape] if shape.rank.is_static else []
            if sizes and sizes[0] == self._fixed_rows > 0:
                sizes[0] = -1
            tensors[name] = DeclaredTensor(
                _DATATYPES[element], tuple(sizes), has_rank=shape.rank.is_static, first_axis=axis
            )
        return tensors


def _names(ports: list[Any], configured: list[dict[str, Any]]) -> list[str]:
    """A tensor may have several names, or none. The one that the config uses wins."""
    wanted = {tensor["name"] for tensor in configured}
    return [min(port.names & wanted or port.names or [port.node.friendly_name]) for port in ports]


def _pad(array: Array, rows: int) -> Array:
    return np.concatenate([array, array[-1:].repeat(rows - len(array), axis=0)])  # with rows that are valid input


def _to_tensor(name: str, array: Array) -> Any:
    if array.dtype == object:
        if any(string.endswith(b"\0") for string in array.flat):
            raise invalid(f"a string of input '{name}' ends in a zero byte, which OpenVINO would drop; send only text")
        tensor = openvino.Tensor(openvino.Type.string, array.shape)
        tensor.bytes_data = array.astype(bytes)
        return tensor
    if array.dtype.name == "bfloat16":
        tensor = openvino.Tensor(openvino.Type.bf16, array.shape)
        tensor.data.view(np.uint16)[...] = array.view(np.uint16)
        return tensor
    return openvino.Tensor(array)


def _from_tensor(tensor: Any) -> Array:
    """A copy, as the next run writes to the same memory."""
    datatype = _DATATYPES[tensor.element_type.get_type_name()]
    array: Array = tensor.bytes_data if datatype == "BYTES" else tensor.data.view(numpy_dtype(datatype)).copy()
    return array


def _cause(error: RuntimeError) -> str:
    """Without the lines that only say where in OpenVINO it was raised."""
    return " ".join(line for line in str(error).splitlines() if line and not line.startswith("Exception from "))
