"""A model's file is enough, and what its config is completed with changes no answer."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.backends.onnx_models import node, save, tensor
from tests.support.metrics_page import MetricsPage
from tests.support.server import Server, wait_until

ONE_INSTANCE = "instance_group { count: 1 } "
COMPLETE = 'input {name: "X" data_type: TYPE_FP32 dims: 2} output {name: "Y" data_type: TYPE_FP32 dims: 2}'
DELAY = "dynamic_batching { max_queue_delay_microseconds: 100000 }"
CLASSES = ["dog", "cat", "eel"]
COEFFICIENTS = np.float32([[1, 0], [0, 1], [-1, 2]])


def constant(name, value):
    return numpy_helper.from_array(np.array(value), name)


def save_batch_sum(folder):
    """Beside each row doubled, the model gives the sum of the whole batch that it ran on."""
    nodes = [
        node("Add", "X X", "DOUBLE"),
        node("ReduceSum", "X", "sum"),
        node("Shape", "X", "shape"),
        node("Expand", "sum shape", "BATCH_SUM"),
    ]
    x, *outputs = (tensor(name, ["batch", 1]) for name in ("X", "DOUBLE", "BATCH_SUM"))
    save(folder, nodes, [x], outputs)


def save_quantised(folder):
    """Its scale comes from the whole batch."""
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["X"], ["small", "scale", "zero"]),
        node("DequantizeLinear", "small scale zero", "Y"),
    ]
    save(folder, nodes, [tensor("X", ["batch", 2])], [tensor("Y", ["batch", 2])])


def save_running_sum(folder):
    x, y = (tensor(name, ["time", "batch"]) for name in "XY")
    save(folder, [node("CumSum", "X axis", "Y")], [x], [y], [constant("axis", 0)])


def save_hits(folder):
    nodes = [node("Reshape", "X any", "flat"), node("Cast", "flat", "hit", to=TensorProto.BOOL)]
    nodes.append(node("Compress", "flat hit", "Y"))
    save(folder, nodes, [tensor("X", ["batch", 4])], [tensor("Y", ["found"])], [constant("any", [-1])])


def save_scaled(folder):
    save(folder, [node("Mul", "X K", "Y")], [tensor("X", ["n", 2]), tensor("K", [])], [tensor("Y", ["n", 2])])


def save_classifier(folder):
    """With the outputs that skl2onnx gives a classifier by default."""
    shared = {"domain": "ai.onnx.ml", "classlabels_strings": CLASSES}
    weights = {"coefficients": COEFFICIENTS.ravel().tolist(), "intercepts": [0.0] * 3, "post_transform": "SOFTMAX"}
    nodes = [
        helper.make_node("LinearClassifier", ["X"], ["output_label", "scores"], **weights, **shared),
        node("ZipMap", "scores", "output_probability", **shared),
    ]
    row = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    maps = helper.make_value_info("output_probability", helper.make_sequence_type_proto(row))
    save(folder, nodes, [tensor("X", [None, 2])], [tensor("output_label", [None], TensorProto.STRING), maps])


def save_softmax(folder):
    tf = import_module("tensorflow")
    serve = tf.function(lambda x: {"Y": tf.nn.softmax(x)}, [tf.TensorSpec([None], name="X")], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder / "1/model.savedmodel"), serve)


MODELS = {
    "bare": (save_batch_sum, None),
    "batched": (save_batch_sum, "dynamic_batching {}"),
    "quantised": (save_quantised, f"{ONE_INSTANCE} max_batch_size: 8 {COMPLETE}"),
    "running_sum": (save_running_sum, f"{ONE_INSTANCE} max_batch_size: 0"),
    "hits": (save_hits, ONE_INSTANCE + DELAY),
    "scaled": (save_scaled, ONE_INSTANCE),
    "classifier": (save_classifier, ONE_INSTANCE),
    "softmax": (save_softmax, None),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("onnx")
    for name, (write, config) in MODELS.items():
        write(repository / name)
        if config:
            (repository / name / "config.pbtxt").write_text(config)
    (repository / "softmax/trimaran.yaml").write_text("instances: 1")
    flags = ("--allow-tfserving", "--allow-remote-uploads", "--model-control-mode=explicit", "--load-model=*")
    with Server(repository, *flags) as server:
        yield server


def infer(server, model, **inputs):
    tensors = [
        {"name": name, "datatype": "FP32", "shape": np.shape(data), "data": data} for name, data in inputs.items()
    ]
    outputs = server.json(f"/v2/models/{model}/infer", {"inputs": tensors})["outputs"]
    return {output["name"]: np.reshape(output["data"], output["shape"]).tolist() for output in outputs}


def infer_together(server, model, values, waiting=1):
    """The workers are stopped until that many requests are queued, however fast the machine is."""

    def pending():
        return MetricsPage(server.metrics()).value("nv_inference_pending_request_count", model=model)

    workers = server.service("control").children()
    with ThreadPoolExecutor(len(values)) as threads:
        try:
            for worker in workers:
                worker.suspend()
            futures = [threads.submit(infer, server, model, X=value) for value in values]
            wait_until(lambda: pending() >= waiting)
        finally:
            for worker in workers:
                worker.resume()
    return [future.result() for future in futures]


def test_the_config_is_completed_from_the_file(server):
    config = server.json("/v2/models/bare/config")
    assert (config["backend"], config["max_batch_size"]) == ("onnxruntime", 4)
    assert [group["count"] for group in config["instance_group"]] == [2]
    tensors = {each["name"]: (each["data_type"], each["dims"]) for each in config["input"] + config["output"]}
    assert tensors == dict.fromkeys(("X", "DOUBLE", "BATCH_SUM"), ("TYPE_FP32", [1]))


def test_a_batch_is_one_run(server):
    bits = [1 << place for place in range(14)]
    answers = infer_together(server, "batched", [[[bit]] for bit in bits], 6)  # two instances hold at most four each
    assert [answer["DOUBLE"] for answer in answers] == [[[2 * bit]] for bit in bits]
    batches = {int(answer["BATCH_SUM"][0][0]) for answer in answers}
    assert sum(batches) == sum(bits)
    assert max(batch.bit_count() for batch in batches) == 4
    assert server.json("/v2/models/batched/stats")["model_stats"][0]["execution_count"] == len(batches)


@pytest.mark.parametrize(
    ("model", "output", "pairs"),
    [
        ("bare", "BATCH_SUM", [([[1]], [[1]]), ([[2]], [[2]])]),
        ("quantised", "Y", [([[0, 1]], [[0, 1]]), ([[0, 1020]], [[0, 1020]])]),
        ("running_sum", "Y", [([[1], [1]], [[1], [2]]), ([[100], [100]], [[100], [200]])]),
        ("hits", "Y", [([[7, 0, 8, 0]], [7, 8]), ([[0, 0, 0, 0]], [])]),
    ],
)
def test_other_clients_change_no_answer(server, model, output, pairs):
    values, expected = zip(*pairs * 6, strict=True)
    assert [answer[output] for answer in infer_together(server, model, values, 8)] == list(expected)


def test_a_request_is_not_split_along_an_axis_that_only_looks_like_a_batch(server):
    assert server.json("/v1/models/softmax:predict", {"instances": [0] * 5})["predictions"] == pytest.approx([0.2] * 5)
    assert infer(server, "bare", X=[[1]] * 9)["BATCH_SUM"] == [[9]] * 9


def test_a_written_0_stands_in_a_file_and_in_an_override(server):
    def served():
        config = server.json("/v2/models/running_sum/config")
        return config["max_batch_size"], list(config["parameters"])

    assert served() == (0, [])
    for override, expected in (({}, (4, ["whole_requests"])), ({"max_batch_size": 0}, (0, []))):
        config = json.dumps({"instance_group": [{"count": 1}], **override})
        server.json("/v2/repository/models/running_sum/load", {"parameters": {"config": config}})
        assert served() == expected


def test_a_scalar_input(server):
    assert infer(server, "scaled", X=[[1, 2]], K=[3]) == {"Y": [[3, 6]]}


def test_a_classifiers_maps_are_columns_in_the_order_of_its_classes(server):
    rows = [[2, 0], [0, 1]]
    odds = np.exp(rows @ COEFFICIENTS.T)
    answer = infer(server, "classifier", X=rows)
    assert answer["output_label"] == [["dog"], ["eel"]]
    np.testing.assert_allclose(answer["output_probability"], odds / odds.sum(axis=1, keepdims=True), rtol=1e-5)
