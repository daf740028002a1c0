"""The standard model as an ONNX file, which two backends read."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.backends.contract.standard import WEIGHT
from tests.backends.onnx_models import node, tensor
from trimaran.model.datatypes import numpy_dtype


def save_standard_graph(form, path):
    constants = {"weight": np.float32(WEIGHT), "one": [1], "swap": [1, 0]}
    nodes = [
        node("Mul", "A weight", "scaled"),
        node("Add", "scaled B", "sum"),
        node("Tanh", "sum", "MIX"),
        node("Shape", "A", "rows", end=1),
        node("Concat", "rows one", "column", axis=0),
        node("Cast", "rows", "rows32", to=onnx.TensorProto.INT32),
        node("Expand", "rows32 column", "ROWS"),
    ]
    inputs = [tensor(name, ["batch", f"{name}_length"]) for name in "AB"]
    outputs = [tensor("MIX", ["batch", "length"]), tensor("ROWS", ["batch", 1], onnx.TensorProto.INT32)]
    for datatype in form.datatypes:
        element = helper.np_dtype_to_tensor_dtype(numpy_dtype(datatype))
        nodes.append(node("Gather", f"IN_{datatype} swap", f"OUT_{datatype}", axis=1))
        inputs.append(tensor(f"IN_{datatype}", ["batch", 2], element))
        outputs.append(tensor(f"OUT_{datatype}", ["batch", 2], element))
    initializers = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "standard", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path)


def as_text(inputs):
    decode = np.frompyfunc(bytes.decode, 1, 1)
    return {name: decode(array) if array.dtype == object else array for name, array in inputs.items()}
