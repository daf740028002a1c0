import tensorflow as tf

from tests.backends.contract.standard import WEIGHT
from trimaran.model.datatypes import numpy_dtype


def _specs(form):
    specs = {name: tf.TensorSpec([None, None], tf.float32, name) for name in "AB"}
    return specs | {f"IN_{t}": tf.TensorSpec([None, 2], tf.as_dtype(numpy_dtype(t)), f"IN_{t}") for t in form.datatypes}


def _standard(inputs, weight):
    rows = tf.shape(inputs["A"])[0]
    return {
        "MIX": tf.tanh(inputs["A"] * weight + inputs["B"]),
        "ROWS": tf.fill([rows, 1], rows),
        **{name.replace("IN_", "OUT_"): tensor[:, ::-1] for name, tensor in inputs.items() if name.startswith("IN_")},
    }


def _eagerly(inputs):
    return _standard({name: tf.constant(array) for name, array in inputs.items()}, WEIGHT)


def savedmodel(form, folder):
    module = tf.Module()
    module.weight = tf.Variable(WEIGHT)  # so that the checkpoint has to be restored
    serve = tf.function(lambda **inputs: _standard(inputs, module.weight), autograph=False)
    tf.saved_model.save(module, str(folder / "model.savedmodel"), serve.get_concrete_function(**_specs(form)))
    return _eagerly


def graphdef(form, folder):
    with tf.Graph().as_default() as graph:
        inputs = {name: tf.compat.v1.placeholder(spec.dtype, spec.shape, name) for name, spec in _specs(form).items()}
        for name, tensor in _standard(inputs, WEIGHT).items():
            tf.identity(tensor, name)
    (folder / "model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())
    return _eagerly
