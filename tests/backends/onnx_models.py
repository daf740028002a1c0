"""Builds small ONNX models, and drives the backend as a worker does."""

import onnx
from google.protobuf import text_format
from onnx import helper

from trimaran.backends.interface import Instance, Model
from trimaran.backends.registry import create_backend
from trimaran.model.request import Request
from trimaran.model.tensor import from_array, to_array
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def tensor(name, shape, element=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def save(folder, nodes, inputs, outputs, initializers=(), filename="model.onnx", external_weights=False):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    path = folder / "1" / filename
    path.parent.mkdir(parents=True)
    opsets = {each.domain: 1 for each in nodes} | {"": 19}
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid(*it) for it in opsets.items()])
    onnx.save(model, path, save_as_external_data=external_weights, location="weights.bin", size_threshold=0)


def save_add_sub(folder, shape=("batch", 2), **options):
    nodes = [node("Add", "A B", "SUM"), node("Sub", "A B", "DIFFERENCE")]
    save(folder, nodes, [tensor(n, shape) for n in "AB"], [tensor(n, shape) for n in ("SUM", "DIFFERENCE")], **options)


def parameters(**values):
    return " ".join(f'parameters {{key: "{key}" value {{string_value: "{value}"}}}}' for key, value in values.items())


def accelerator(name, **values):
    given = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in values.items())
    return f'optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "{name}" {given} }} }} }}'


def complete(folder, config_text="", **backend_options):
    backend = create_backend("onnxruntime", Model("m", 1, folder, backend_options), host=None)
    return backend.complete_config(config_to_dict(text_format.Parse(config_text, ModelConfig())))


def load(folder, config_text="", threads=1, kind="CPU", device_id=0, **instance):
    backend = create_backend("onnxruntime", Model("m", 1, folder), host=None)
    backend.load(complete(folder, config_text), Instance("m_0_0", kind, device_id, threads, **instance))
    return backend


def execute(backend, *batch, outputs=None):
    """Each request is a dict of arrays, and so is each result."""
    requests = []
    for index, arrays in enumerate(batch):
        inputs = [from_array(name, array) for name, array in arrays.items()]
        rows = inputs[0].shape[0] if inputs[0].shape else 1
        requests.append(Request(inputs, outputs[index] if outputs else [], call=index + 1, rows=rows))
    responses = backend.execute(requests)
    assert [response.call for response in responses] == [request.call for request in requests]
    for response in responses:
        if response.failure:
            raise response.failure.error()
    return [{output.name: to_array(output) for output in response.outputs} for response in responses]
