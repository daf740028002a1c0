"""A strict fake of TensorRT's runtime. Its plans, from tests/backends/tensorrt/engines.py, wrap ONNX models."""

import ctypes
import json
import os
from typing import NamedTuple

import numpy as np

from ._context import IExecutionContext, driver, require
from ._types import (
    DataType,
    Dims,
    ExecutionContextAllocationStrategy,
    ILogger,
    IOutputAllocator,  # noqa: F401
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

__version__ = "11.4.0.106"

# What the real library logs, up to the details that follow.
_MESSAGES = {
    "magic": "Serialization assertion header.magicTag == kEXPECTED_MAGIC_TAG failed.",
    "version": "The engine plan file is not compatible with this version of TensorRT, expecting library version ",
    "device": "The engine plan file is generated on an incompatible device, expecting compute ",
    "host code": "Cannot deserialize engine with lean runtime since IRuntime::getEngineHostCodeAllowed() is false.",
    "plugin": "Cannot find plugin: ",
    "memory": "OutOfMemory",
}
_TYPES = {
    "tensor(float)": (DataType.FLOAT, "float32"),
    "tensor(float16)": (DataType.HALF, "float16"),
    "tensor(int8)": (DataType.INT8, "int8"),
    "tensor(int32)": (DataType.INT32, "int32"),
    "tensor(int64)": (DataType.INT64, "int64"),
    "tensor(uint8)": (DataType.UINT8, "uint8"),
    "tensor(bool)": (DataType.BOOL, "bool"),
    "tensor(float8e4m3fn)": (DataType.FP8, "uint8"),
}


class _Tensor(NamedTuple):
    datatype: DataType
    dtype: np.dtype
    shape: tuple


def init_libnvinfer_plugins(logger, namespace):
    require(logger._is_initialised, "the base class's __init__ was not called")
    return True


class IPluginRegistry:
    def __init__(self):
        self._libraries = []

    def load_library(self, plugin_path):
        self._libraries.append(ctypes.CDLL(plugin_path))


class Runtime:
    __slots__ = ("_logger", "_registry", "engine_host_code_allowed")

    def __init__(self, logger):
        require(driver()._machine.contexts, "no GPU is selected; with none at all the real one ends the process")
        self._logger = logger
        self._registry = IPluginRegistry()
        self.engine_host_code_allowed = False

    def get_plugin_registry(self):
        return self._registry

    def deserialize_cuda_engine(self, serialized_engine):
        machine = driver()._machine
        try:
            plan = json.loads(bytes(serialized_engine))
        except ValueError:
            return self._fail("magic")
        if plan["version"] != __version__:
            return self._fail("version", f"{__version__} got {plan['version']}")
        if plan["capability"] != machine.compute_capability:
            return self._fail("device", f"{machine.compute_capability} got compute {plan['capability']}")
        if plan["has_host_code"] and not self.engine_host_code_allowed:
            return self._fail("host code")
        # A plugin is a symbol, of the process or of a library in the registry.
        libraries = [ctypes.CDLL(None), *self._registry._libraries]
        if plan["plugin"] and not any(hasattr(library, plan["plugin"]) for library in libraries):
            return self._fail("plugin", plan["plugin"])
        if plan["weight_bytes"] > machine.free_bytes():
            return self._fail("memory")
        return ICudaEngine(plan, self._logger)

    def _fail(self, cause, details=""):
        self._logger.log(ILogger.Severity.ERROR, _MESSAGES[cause] + details)


class ICudaEngine:
    def __init__(self, plan, logger):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(bytes.fromhex(plan["onnx"]), options)
        self._plan, self._logger, self._device = plan, logger, driver()._machine.current_device()
        self._inputs = [node.name for node in self._session.get_inputs()]
        self._tensors = {
            node.name: _Tensor(
                _TYPES[node.type][0],
                np.dtype(_TYPES[node.type][1]),
                tuple(size if isinstance(size, int) else -1 for size in node.shape),
            )
            for node in (*self._session.get_inputs(), *self._session.get_outputs())
        }

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    @property
    def num_optimization_profiles(self):
        return len(self._plan["profiles"])

    @property
    def device_memory_size_v2(self):
        return self._plan["activation_bytes"]

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self._tensors[name].datatype

    def get_tensor_shape(self, name):
        return Dims(self._tensors[name].shape)

    def get_tensor_format(self, name):
        return TensorFormat[self._plan["format"]]

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return name in self._plan["shape_tensors"]

    def get_tensor_profile_shape(self, name, profile_index):
        require(name in self._inputs and not self.is_shape_inference_io(name), f"{name} has no shapes in a profile")
        return list(map(Dims, self._plan["profiles"][profile_index][name]))

    def get_tensor_profile_values(self, name, profile_index):
        """As in the real one, `name` is the profile's index and `profile_index` is the name."""
        require(self.is_shape_inference_io(profile_index), f"{profile_index} has no values in a profile")
        return self._plan["profiles"][name][profile_index]

    def create_execution_context(self, strategy):
        require(strategy is ExecutionContextAllocationStrategy.USER_MANAGED, "an unknown strategy")
        require(driver()._machine.current_device() == self._device, "the engine is on another GPU")
        return IExecutionContext(self)

    def _run(self, inputs):
        names = [node.name for node in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))
