"""What is the TensorFlow backend's own. The contract suite has the rest."""

import os
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.driver import Driver
from trimaran.backends.interface import Instance
from trimaran.backends.parameters import Parameters
from trimaran.model.errors import Code, ServingError

pytestmark = pytest.mark.slow

X = np.float32([[1, 2]])
GRAPHDEF = 'platform: "tensorflow_graphdef" output {name: "Y"} '


@pytest.fixture(scope="module")
def tf():
    return import_module("trimaran.backends.tensorflow").tf


@pytest.fixture
def model(tmp_path):
    return Driver("tensorflow", tmp_path)


@pytest.fixture
def save(tf, model):
    def save(module=None, spec=None, **functions):
        spec = spec or tf.TensorSpec([None, 2], name="X")
        signatures = {name: tf.function(function, [spec], autograph=False) for name, function in functions.items()}
        tf.saved_model.save(module or tf.Module(), str(model.version / "model.savedmodel"), signatures)

    return save


@pytest.fixture
def save_graph(tf, model):
    def save_graph(compute, shape=(None, 2)):
        with tf.Graph().as_default() as graph:
            tf.identity(compute(tf.compat.v1.placeholder(tf.float32, shape, "X")), "Y")
        (model.version / "model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())

    return save_graph


def test_a_keras_export(model):
    keras = import_module("keras")
    network = keras.Sequential([keras.Input([2], name="X"), keras.layers.Dense(3), keras.layers.BatchNormalization()])
    network.export(model.version / "model.savedmodel", verbose=False)
    [result] = model.load().run(X=X).values()
    assert_allclose(result, network(X), rtol=1e-5)


def test_an_output_whose_length_depends_on_the_data_is_not_cut_by_rows(tf, model, save):
    save(serving_default=lambda x: {"Y": tf.boolean_mask(x, x > 1)}, negate=lambda x: {"Y": -x})
    assert model.load("dynamic_batching {}").run(X=np.float32([[7, 8]]))["Y"].tolist() == [7, 8]
    with pytest.raises(ServingError, match="first dimension of output 'Y' is a size that may depend on the data"):
        model.complete("max_batch_size: 8")
    assert model.complete("dynamic_batching {}", TF_SIGNATURE_DEF="negate")["max_batch_size"] == 4


def test_signatures_and_tags(model, save):
    save(double=lambda x: {"Y": x * 2}, negate=lambda x: {"Y": -x})
    assert_array_equal(model.load(TF_SIGNATURE_DEF="negate").run(X=X)["Y"], -X)
    with pytest.raises(ServingError, match=r"no signature 'serving_default': set .* \['double', 'negate'\]"):
        model.load()
    with pytest.raises(ServingError, match=r"no graph is tagged 'train': set TF_GRAPH_TAG to one of \['serve'\]"):
        model.load(TF_GRAPH_TAG="train")
    save(only=lambda x: {"Y": x * 3})
    assert_array_equal(model.load().run(X=X)["Y"], X * 3)


def test_tables_are_filled_from_assets_and_a_scalar_may_have_dims_1(tf, model, save, tmp_path):
    (words := tmp_path / "words.txt").write_text("zero\none\n")
    module, index = tf.Module(), tf.lookup.TextFileIndex
    source = tf.lookup.TextFileInitializer(str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    module.table = tf.lookup.StaticHashTable(source, -1)
    save(module, tf.TensorSpec([], tf.string, "X"), serve=lambda x: {"ID": module.table.lookup(x), "TEXT": x + "\0"})
    words.unlink()
    model.load('input {name: "X" dims: 1} output [{name: "ID" dims: 1}, {name: "TEXT" dims: 1}]')
    outputs = model.run(X=np.array([b"one"], object))
    assert (outputs["ID"].tolist(), outputs["TEXT"].tolist()) == ([1], [b"one\0"])


@pytest.mark.parametrize("size_bytes", [None, 20], ids=["missing", "truncated"])
def test_damaged_weights(tf, model, save, size_bytes):
    module = tf.Module()
    module.weights = tf.Variable(np.ones((2, 50), np.float32))
    save(module, serve=lambda x: {"Y": x @ module.weights})
    [weights] = (model.version / "model.savedmodel/variables").glob("*.data-*")
    os.truncate(weights, size_bytes) if size_bytes else weights.unlink()
    with pytest.raises(ServingError, match=r"(?s)TensorFlow cannot load it.*(No such file|less bytes)") as raised:
        model.load()
    assert len(raised.value.message) < 1000


def test_a_graphdef_needs_only_the_names_of_its_outputs(tf, model, save_graph):
    save_graph(lambda x: [tf.compat.v1.placeholder(tf.int32, name="labels"), tf.negative(x)][1])
    config = model.complete(GRAPHDEF)
    assert (config["max_batch_size"], [(t["name"], t["dims"]) for t in config["input"]]) == (4, [("X", [2])])
    assert_array_equal(model.load(GRAPHDEF).run(X=X)["Y"], -X)
    with pytest.raises(ServingError, match=r"name them in config\.pbtxt"):
        model.load('platform: "tensorflow_graphdef"')
    with pytest.raises(ServingError, match=r"names a tensor that 'model\.graphdef' lacks.*'Z:0'"):
        model.load(GRAPHDEF + 'input {name: "Z"}')


def test_an_unknown_rank_is_not_taken_for_a_scalar(tf, model, save_graph):
    save_graph(tf.negative, shape=None)
    with pytest.raises(ServingError, match="does not give the rank of input 'X': write its dims"):
        model.load(GRAPHDEF)
    model.load('platform: "tensorflow_graphdef" input {name: "X" dims: 1} output {name: "Y" dims: 1}')
    assert_array_equal(model.run(X=X[0, :1])["Y"], -X[0, :1], strict=True)


def test_init_ops_and_devices_written_into_the_graph(tf, model, save_graph):
    def scale(x):
        with tf.device("/job:trainer/GPU:7"):
            y = x * tf.compat.v1.get_variable("weight", initializer=3.0)
        tf.compat.v1.global_variables_initializer()
        return y

    save_graph(scale)
    with pytest.raises(ServingError, match="Could not find variable weight") as raised:
        model.load(GRAPHDEF).run(X=X)
    assert raised.value.code == Code.INTERNAL
    (model.version.parent / "init.json").write_text('{"init_ops": ["init"]}')
    assert_array_equal(model.load(GRAPHDEF, TF_INIT_OPS_FILE="init.json").run(X=X)["Y"], X * 3)
    (model.version / "init.json").write_text("[]")
    with pytest.raises(ServingError, match=r"'init\.json' must be JSON such as"):
        model.load(GRAPHDEF, TF_INIT_OPS_FILE="init.json")
    with pytest.raises(ServingError, match="is not in the model's folder"):
        model.load(GRAPHDEF, TF_INIT_OPS_FILE=__file__)


def test_precision(tf, model, save_graph, caplog):
    """Which way bf16 goes depends on the CPU. TF_ENABLE_ONEDNN_OPTS=0 shows the other."""
    x, weights = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    save_graph(lambda x: x @ weights, shape=(64, 64))
    assert_allclose(model.load(GRAPHDEF, precision="fp32").run(X=x)["Y"], x @ weights, atol=1e-4)
    error = np.abs(model.load(GRAPHDEF, precision="bf16").run(X=x)["Y"] - x @ weights).max()
    assert error < 0.5
    assert (error > 1e-3) != ("runs without bf16" in caplog.text)
    with pytest.raises(ServingError, match="fp16 for KIND_GPU"):
        model.load(GRAPHDEF, precision="fp16")


def test_a_gpu_instance_never_runs_on_the_cpu(tf, model, save_graph):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("this host has a GPU")
    save_graph(tf.negative)
    with pytest.raises(ServingError, match="TensorFlow sees no GPU"):
        model.load(GRAPHDEF, kind="GPU")


def test_a_session_keeps_to_its_threads_and_its_device(tf, model, save_graph):
    save_graph(tf.negative)
    backend = model.load(GRAPHDEF, threads=3, TF_NUM_INTER_THREADS=1).backend
    cpu = backend._session._config
    assert (cpu.intra_op_parallelism_threads, cpu.inter_op_parallelism_threads) == (3, 1)
    assert dict(cpu.device_count) == {"GPU": 0}
    gpu = backend._session_options({}, Parameters(backend.model, {}), Instance("m_0_0", "GPU", 1, 1, "fp16"))
    assert (gpu.gpu_options.visible_device_list, gpu.gpu_options.allow_growth) == ("1", True)
    assert gpu.graph_options.rewrite_options.auto_mixed_precision == gpu.graph_options.rewrite_options.ON
