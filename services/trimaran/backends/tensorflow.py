"""TensorFlow's SavedModel and GraphDef. Both run in a session, which holds its own threads and devices."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trimaran.backends.batched import BatchedBackend
from trimaran.backends.config import model_inputs, model_outputs, op_libraries
from trimaran.backends.interface import Config, Instance, Model
from trimaran.backends.parameters import Parameters, load_error, model_path
from trimaran.backends.signature import DATA_DEPENDENT, DeclaredTensor, FileSignature
from trimaran.model.datatypes import datatype_of
from trimaran.model.errors import internal, invalid
from trimaran.model.tensor import Array

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # read when the library loads; warnings and errors remain

import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.util._pywrap_util_port import IsMklEnabled  # whether oneDNN is on; it has no public name

logger = logging.getLogger(__name__)

_MIXED_PRECISION = "auto_mixed_precision"
# The graph rewrite for each kind of instance and precision.
_REWRITES = {("GPU", "fp16"): _MIXED_PRECISION, ("CPU", "bf16"): "auto_mixed_precision_onednn_bfloat16"}
_DATA_DEPENDENT_OPERATIONS = ("DynamicPartition", "NonMaxSuppression", "Unique", "Where")  # and their later versions


class _Port(NamedTuple):
    tensor_name: str  # in the graph, such as "dense/BiasAdd:0"
    dtype: Any
    shape: Any


class _SavedModel:
    """Reads the signature without loading the weights."""

    def __init__(self, model: Model, config: Config) -> None:
        parameters = Parameters(model, config)
        path = model_path(model, config, "model.savedmodel", inside_folder="saved_model.pb")
        self._folder = path.parent
        self._tags = {tag.strip() for tag in parameters.text("TF_GRAPH_TAG", "serve").split(",")}
        graphs = _parse(model, path, SavedModel()).meta_graphs
        graph = next((graph for graph in graphs if set(graph.meta_info_def.tags) == self._tags), None)
        if graph is None:
            tags = [",".join(graph.meta_info_def.tags) for graph in graphs]
            raise load_error(model, f"no graph is tagged '{','.join(self._tags)}': set TF_GRAPH_TAG to one of {tags}")

        names = sorted(name for name in graph.signature_def if not name.startswith("__"))
        name = parameters.text("TF_SIGNATURE_DEF", names[0] if len(names) == 1 else "serving_default")
        if name not in names:
            raise load_error(model, f"it has no signature '{name}': set TF_SIGNATURE_DEF to one of {names}")
        self.is_data_dependent = _is_data_dependent(graph.graph_def, graph.signature_def[name].outputs.values())
        self.inputs = self._ports(model, graph.signature_def[name].inputs)
        self.outputs = self._ports(model, graph.signature_def[name].outputs)

    @staticmethod
    def _ports(model: Model, tensors: Mapping[str, Any]) -> dict[str, _Port]:
        for name, tensor in tensors.items():
            if not tensor.name:
                raise load_error(model, f"'{name}' is sparse or ragged: save a signature of dense tensors")
        return {
            name: _Port(tensor.name, tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.tensor_shape))
            for name, tensor in sorted(tensors.items())
        }

    def load_into(self, session: Any, clear_devices: bool) -> None:
        tf.compat.v1.saved_model.load(session, self._tags, str(self._folder), clear_devices=clear_devices)


class _GraphDef:
    """It has no signature: the config names the outputs, and the inputs are what those depend on."""

    def __init__(self, model: Model, config: Config) -> None:
        path = model_path(model, config, "model.graphdef")
        self._definition = _parse(model, path, tf.compat.v1.GraphDef())
        with tf.Graph().as_default() as graph:
            try:
                tf.import_graph_def(self._definition, name="")
            except (ValueError, tf.errors.OpError) as error:
                raise load_error(model, f"'{path.name}' is not a graph that TensorFlow can run: {error}") from None

        def find(names: Iterable[str]) -> dict[str, Any]:
            try:
                return {name: graph.get_tensor_by_name(name if ":" in name else f"{name}:0") for name in names}
            except (KeyError, ValueError) as error:
                raise load_error(model, f"the config names a tensor that '{path.name}' lacks: {error}") from None

        outputs = find(model_outputs(config))
        if not outputs:
            raise load_error(model, "a GraphDef does not say what its outputs are: name them in config.pbtxt")
        inputs = find(model_inputs(config))
        inputs |= find(_placeholders(outputs.values(), inputs.values()))
        self.is_data_dependent = _is_data_dependent(self._definition, outputs.values())
        self.inputs = {name: _Port(tensor.name, tensor.dtype, tensor.shape) for name, tensor in inputs.items()}
        self.outputs = {name: _Port(tensor.name, tensor.dtype, tensor.shape) for name, tensor in outputs.items()}

    def load_into(self, session: Any, clear_devices: bool) -> None:
        if clear_devices:
            for node in self._definition.node:
                node.device = ""
        tf.import_graph_def(self._definition, name="")


class TensorFlowBackend(BatchedBackend):
    def complete_config(self, config: Config) -> Config:
        return self._signature(self._open(config)).complete(config)

    def load_runtime(self, config: Config, instance: Instance) -> None:
        parameters = Parameters(self.model, config)
        file = self._open(config)
        self.agree_with(self._signature(file), config)
        options, init_ops = self._session_options(config, parameters, instance), self._init_ops(parameters)
        if instance.precision == "fp32":
            tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            with tf.Graph().as_default() as graph:
                self._session = tf.compat.v1.Session(config=options)
                if instance.kind == "GPU" and all(found.device_type != "GPU" for found in self._session.list_devices()):
                    raise load_error(
                        self.model, 'TensorFlow sees no GPU: run `pip install "tensorflow[and-cuda]"`, or use KIND_CPU'
                    )
                file.load_into(self._session, clear_devices=instance.kind != "MODEL")
                self._session.run(init_ops)
        except (ValueError, KeyError, OSError, RuntimeError, tf.errors.OpError) as error:
            raise load_error(self.model, f"TensorFlow cannot load it: {_cause(error)}") from None
        self._inputs = {name: graph.get_tensor_by_name(port.tensor_name) for name, port in file.inputs.items()}
        self._outputs = {name: graph.get_tensor_by_name(port.tensor_name) for name, port in file.outputs.items()}

    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        try:
            results = self._session.run(
                [self._outputs[name] for name in output_names],
                {self._inputs[name]: array for name, array in inputs.items()},
            )
        except (ValueError, tf.errors.OpError) as error:
            report = invalid if isinstance(error, ValueError | tf.errors.InvalidArgumentError) else internal
            raise report(f"TensorFlow error in model '{self.model.name}': {_cause(error)}") from None
        return [np.asarray(result, object if isinstance(result, bytes) else None) for result in results]

    def close(self) -> None:
        self._session.close()

    def _open(self, config: Config) -> _SavedModel | _GraphDef:
        for library in op_libraries(config):
            try:
                tf.load_op_library(library)
            except tf.errors.OpError as error:
                raise load_error(self.model, f"op library '{library}' cannot be used: {_cause(error)}") from None
        if config.get("platform") == "tensorflow_graphdef":
            return _GraphDef(self.model, config)
        return _SavedModel(self.model, config)

    def _signature(self, file: _SavedModel | _GraphDef) -> FileSignature:
        outputs = self._declare(file.outputs, DATA_DEPENDENT if file.is_data_dependent else "")
        return FileSignature(self.model, self._declare(file.inputs), outputs)

    def _declare(self, ports: Mapping[str, _Port], first_axis: str = "") -> dict[str, DeclaredTensor]:
        tensors = {}
        for name, (_, dtype, shape) in ports.items():
            try:
                datatype = datatype_of(np.dtype(dtype.as_numpy_dtype))
            except (TypeError, KeyError):
                raise load_error(self.model, f"'{name}' is {dtype.name}, which the protocol cannot carry") from None
            sizes = [] if shape.rank is None else [-1 if size is None else size for size in shape.as_list()]
            tensors[name] = DeclaredTensor(
                datatype, tuple(sizes), has_rank=shape.rank is not None, first_axis=first_axis
            )
        return tensors

    def _session_options(self, config: Config, parameters: Parameters, instance: Instance) -> Any:
        options = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=parameters.count("TF_NUM_INTRA_THREADS", 0) or instance.threads,
            inter_op_parallelism_threads=parameters.count("TF_NUM_INTER_THREADS", 0) or instance.threads,
            allow_soft_placement=parameters.switch("allow-soft-placement", True),
        )
        fraction = parameters.number("gpu-memory-fraction", 0, lowest=0, highest=1)
        options.gpu_options.per_process_gpu_memory_fraction = fraction
        options.gpu_options.allow_growth = not fraction  # or it takes the whole GPU at once
        if instance.kind == "GPU":
            options.gpu_options.visible_device_list = str(instance.device_id)
        elif instance.kind == "CPU":
            options.device_count["GPU"] = 0

        optimization = config.get("optimization", {})
        level = optimization.get("graph", {}).get("level", 0)
        options.graph_options.optimizer_options.global_jit_level = max(-1, min(level, 2))
        precision = instance.precision
        for accelerator in optimization.get("execution_accelerators", {}).get("gpu_execution_accelerator", ()):
            if accelerator["name"] == _MIXED_PRECISION and instance.kind == "GPU":
                precision = precision or "fp16"
            else:
                logger.warning("model '%s' runs without the accelerator '%s'", self.model.name, accelerator["name"])
        if precision and precision != "fp32":
            if (instance.kind, precision) not in _REWRITES:
                raise load_error(self.model, "TensorFlow has the precision fp16 for KIND_GPU, and bf16 for KIND_CPU")
            setattr(options.graph_options.rewrite_options, _REWRITES[instance.kind, precision], RewriterConfig.ON)
            if precision == "bf16" and not IsMklEnabled():  # TensorFlow would skip the rewrite without a word
                logger.warning(
                    "model '%s' runs without bf16, as TensorFlow's oneDNN is off on this CPU", self.model.name
                )
        return options

    def _init_ops(self, parameters: Parameters) -> list[str]:
        if not (name := parameters.text("TF_INIT_OPS_FILE")):
            return []
        places = (self.model.version_folder / name, self.model.folder / name)
        path = next((place for place in places if place.is_file()), None)
        if path is None or not path.resolve().is_relative_to(self.model.folder.resolve()):
            raise load_error(self.model, f"TF_INIT_OPS_FILE '{name}' is not in the model's folder or its version's")
        try:
            return list(json.loads(path.read_bytes())["init_ops"])
        except (ValueError, KeyError, TypeError):
            raise load_error(self.model, f'\'{name}\' must be JSON such as {{"init_ops": ["init"]}}') from None


def _parse(model: Model, path: Path, message: Any) -> Any:
    try:
        message.ParseFromString(path.read_bytes())
    except Exception as error:  # protobuf's own, which a worker does not import
        raise load_error(model, f"'{path.name}' is not a whole {type(message).__name__}: {error}") from None
    return message


def _placeholders(outputs: Iterable[Any], fed: Iterable[Any]) -> list[str]:
    """The names of those that the outputs need beyond the tensors that are fed."""
    seen = {tensor.op for tensor in fed}
    waiting, names = [tensor.op for tensor in outputs], []
    while waiting:
        if (operation := waiting.pop()) not in seen:
            seen.add(operation)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
            if operation.type == "Placeholder":
                names.append(operation.name)
    return sorted(names)


def _is_data_dependent(definition: Any, outputs: Iterable[Any]) -> bool:
    """Whether the outputs depend on an operation whose result's size depends on values."""
    nodes = {node.name: node for node in definition.node}
    functions = {function.signature.name: function for function in definition.library.function}

    def take(references: Iterable[str]) -> list[Any]:
        names = (reference.removeprefix("^").partition(":")[0] for reference in references)
        return [nodes.pop(name) for name in names if name in nodes]

    waiting = [(node, True) for node in take(tensor.name for tensor in outputs)]
    while waiting:
        node, is_in_graph = waiting.pop()  # the nodes of a function are taken all at once
        if node.op.startswith(_DATA_DEPENDENT_OPERATIONS):
            return True
        if is_in_graph:
            waiting += [(source, True) for source in take(node.input)]
        called = [each.name for value in node.attr.values() for each in (value.func, *value.list.func)]
        for name in (node.op, *called):
            if name in functions:
                waiting += [(inner, False) for inner in functions.pop(name).node_def]
    return False


def _cause(error: Exception) -> str:
    """TensorFlow's message, without the stack of the code that built the graph."""
    original = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
    return str(getattr(original, "message", original)).strip()
