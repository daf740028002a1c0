"""The small ONNX models of the race. Each maps X to Y, and has a twin in numpy that says what Y must be."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trimaran.model.tensor import Array

_RANDOM = np.random.default_rng(0)
_HIDDEN, _HIDDEN_BIAS, _LAST, _LAST_BIAS = (
    _RANDOM.normal(0, 0.1, shape).astype(np.float32) for shape in ((64, 256), (256,), (256, 16), (16,))
)
_MEANS = 1024


def mlp(x: Array) -> Array:
    return np.maximum(x @ _HIDDEN + _HIDDEN_BIAS, 0) @ _LAST + _LAST_BIAS


def image_in(x: Array) -> Array:
    """Every value of the image bears on the answer."""
    return x.reshape(len(x), _MEANS, -1).mean(axis=2)


def image_in_out(x: Array) -> Array:
    return -x


def write_onnx_models(library: Path) -> None:
    node, image = helper.make_node, [3, "height", "width"]
    _write(
        library / "mlp",
        [node("Gemm", ["X", "W1", "B1"], ["A"]), node("Relu", ["A"], ["H"]), node("Gemm", ["H", "W2", "B2"], ["Y"])],
        {"X": [64], "Y": [16]},
        {"W1": _HIDDEN, "B1": _HIDDEN_BIAS, "W2": _LAST, "B2": _LAST_BIAS},
    )
    _write(
        library / "image_in",
        [node("Reshape", ["X", "SHAPE"], ["PARTS"]), node("ReduceMean", ["PARTS"], ["Y"], axes=[2], keepdims=0)],
        {"X": image, "Y": [_MEANS]},
        {"SHAPE": np.array([0, _MEANS, -1], np.int64)},
    )
    _write(library / "image_in_out", [node("Neg", ["X"], ["Y"])], {"X": image, "Y": image}, {})


def _write(folder: Path, nodes: list[onnx.NodeProto], dims: dict[str, list], constants: dict[str, Array]) -> None:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", *dims[name]]) for name in "XY")
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, folder.name, [x], [y], initializers)
    (folder / "1").mkdir()
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "1/model.onnx"
    )
