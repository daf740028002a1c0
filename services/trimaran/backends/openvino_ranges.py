"""OpenVINO's CPU computes 64-bit integers in 32 bits. This finds the runs in which that would change a value."""

from typing import Any

import numpy as np
from openvino import Type, opset13
from openvino.utils.node_factory import NodeFactory

from trimaran.model.errors import ServingError, invalid
from trimaran.model.tensor import Array

_INT32 = np.iinfo(np.int32)
_WHOLE_FLOATS = 2**24  # FP32 holds every whole number up to this one

# Operations that can leave the range of their operands: how many inputs are operands, and the bound of exact results.
# Those with the lower bound work in FP32.
_GROWING = {
    **dict.fromkeys(("Add", "Subtract", "Multiply"), (2, 2**31)),
    **dict.fromkeys(("Power", "SquaredDifference", "MatMul"), (2, _WHOLE_FLOATS)),
    **dict.fromkeys(("CumSum", "ReduceSum", "ReduceProd", "ReduceL1"), (1, _WHOLE_FLOATS)),
}
# These stay in range, but their first operand passes through FP32.
_ROUNDING = frozenset(("Divide", "Mod", "FloorMod", "ReduceMax", "ReduceMin", "ReduceMean"))
# To these, a constant of 2**63 - 1 means "no bound", and so does 2**31 - 1.
_BOUNDED = frozenset(("Slice", "StridedSlice", "Minimum", "Maximum"))
_FIX = "serve the model with the onnxruntime backend, which computes in 64 bits"


class OverflowCheck:
    """Adds an output to the graph for each operation that may overflow: its largest value, worked out in FP32."""

    def __init__(self, model_name: str, graph: Any) -> None:
        self._model_name = model_name
        self._watched: list[tuple[int, str, int]] = []  # an added output's index, its operation, and its bound
        varying: set[int] = set()  # the nodes that depend on inputs' values; shapes alone are always in range
        for node in graph.get_ordered_ops():
            kind, sources = node.get_type_name(), node.input_values()
            if kind == "Parameter" or (
                kind != "ShapeOf" and any(source.node.get_instance_id() in varying for source in sources)
            ):
                varying.add(node.get_instance_id())
                if node.get_output_size() and _is_wide(node.output(0)):
                    self._watch(graph, node)

    def check_inputs(self, inputs: dict[str, Array]) -> None:
        for name, array in inputs.items():
            if array.dtype.kind in "iu" and array.itemsize == 8 and not _fits(array):
                raise self._error(f"input '{name}' has a value beyond 32 bits")

    def check_run(self, request: Any) -> None:
        for index, operation, bound in self._watched:
            if request.get_output_tensor(index).data.item() >= bound:
                raise self._error(f"its operation '{operation}' meets a value of {bound} or more")

    def _watch(self, graph: Any, node: Any) -> None:
        kind, sources = node.get_type_name(), node.input_values()
        for source in sources[:1] if kind in _BOUNDED else sources:
            if source.node.get_type_name() == "Constant" and _is_wide(source) and not _fits(source.node.data):
                raise self._error(f"its constant '{source.node.friendly_name}' has a value beyond 32 bits")
        if kind in _GROWING:
            operands, bound = _GROWING[kind]
            arguments = [*map(_as_float, sources[:operands]), *sources[operands:]]
            value = NodeFactory(node.get_type_info().version_id).create(kind, arguments, node.get_attributes())
        elif kind in _ROUNDING:
            value, bound = _as_float(sources[0]), _WHOLE_FLOATS
        elif kind == "Convert" and (sources[0].element_type.is_real() or sources[0].element_type == Type.u32):
            value, bound = _as_float(sources[0]), 2**31
        else:
            return
        flat = opset13.reshape(opset13.absolute(value), [-1], special_zero=False)
        never_empty = opset13.concat([flat, opset13.constant(np.zeros(1, np.float32))], 0)
        self._watched.append((len(graph.outputs), node.friendly_name, bound))
        graph.add_results([opset13.result(opset13.reduce_max(never_empty, [0]))])

    def _error(self, problem: str) -> ServingError:
        return invalid(f"OpenVINO cannot compute model '{self._model_name}' exactly, as {problem}; {_FIX}")


def _is_wide(port: Any) -> bool:
    return port.element_type in (Type.i64, Type.u64)


def _fits(array: Array) -> bool:
    return not array.size or (_INT32.min <= int(array.min()) and int(array.max()) <= _INT32.max)


def _as_float(port: Any) -> Any:
    return opset13.convert(port, Type.f32).output(0)
