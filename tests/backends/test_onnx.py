import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, numpy_helper

from tests.backends.onnx_models import execute, load, node, parameters, save, save_add_sub, tensor
from trimaran.model.errors import Code, ServingError


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("width", [2, 20_000], ids=["inline", "bulk"])
def test_each_request_gets_its_own_rows_and_outputs(tmp_path, width):
    save_add_sub(tmp_path, ("batch", width))
    a, b = np.random.default_rng(0).random((2, 4, width), np.float32)
    first, second, third = execute(
        load(tmp_path),
        {"A": a[:1], "B": b[:1]},
        {"B": b[1:3], "A": a[1:3]},
        {"A": a[3:], "B": b[3:]},
        outputs=[["DIFFERENCE"], [], ["SUM"]],
    )
    assert (list(first), list(second), list(third)) == (["DIFFERENCE"], ["SUM", "DIFFERENCE"], ["SUM"])
    assert_array_equal(first["DIFFERENCE"], (a - b)[:1])
    assert_array_equal(second["SUM"], (a + b)[1:3])
    assert_array_equal(third["SUM"], (a + b)[3:])


def test_a_batch_is_one_run(tmp_path):
    axis = numpy_helper.from_array(np.array(0), "axis")
    save(tmp_path, [node("CumSum", "X axis", "Y")], [tensor("X", ["n", 1])], [tensor("Y", ["n", 1])], [axis])
    results = execute(load(tmp_path), *[{"X": floats([1])}] * 3)
    assert [result["Y"].item() for result in results] == [1, 2, 3]


def test_a_later_run_leaves_earlier_responses_alone(tmp_path):
    save_add_sub(tmp_path, ("batch", 20_000))
    backend, ones = load(tmp_path), np.ones((1, 20_000), np.float32)
    [first] = execute(backend, {"A": ones, "B": ones})
    execute(backend, {"A": ones * 5, "B": ones})
    assert_array_equal(first["SUM"], ones * 2)


def test_an_output_without_the_batch_dimension_is_an_error(tmp_path):
    save(tmp_path, [node("Transpose", "X", "Y")], [tensor("X", ["n", "m"])], [tensor("Y", ["m", "n"])])
    with pytest.raises(ServingError, match=r"output 'Y' of model 'm' has shape \[3,1\] for a batch of 1"):
        execute(load(tmp_path, 'output {name: "Y" dims: -1}'), {"X": floats([1, 2, 3])})


def test_empty_tensors(tmp_path):
    save_add_sub(tmp_path, ("batch", "length"))
    empty = np.zeros((1, 0), np.float32)
    results = execute(load(tmp_path), *[{"A": empty, "B": empty}] * 2)
    assert [result["SUM"].shape for result in results] == [(1, 0), (1, 0)]


def test_strings(tmp_path):
    x, y = (tensor(name, ["n", 1], TensorProto.STRING) for name in "XY")
    save(tmp_path, [node("Identity", "X", "Y")], [x], [y])
    backend = load(tmp_path)
    results = execute(backend, {"X": np.array([["héllo"], [""]])}, {"X": np.array([["世界"]])})
    assert [result["Y"].tolist() for result in results] == [[["héllo".encode()], [b""]], [["世界".encode()]]]
    with pytest.raises(ServingError, match="input 'X' must hold UTF-8") as raised:
        execute(backend, {"X": np.array([[b"\xff"]], dtype=object)})
    assert raised.value.code == Code.INVALID_ARGUMENT


def test_bfloat16(tmp_path):
    nodes = [node("Cast", "X", "WIDE", to=TensorProto.FLOAT), node("Cast", "WIDE", "Y", to=TensorProto.BFLOAT16)]
    x, y = (tensor(name, ["n", 2], TensorProto.BFLOAT16) for name in "XY")
    save(tmp_path, nodes, [x], [y, tensor("WIDE", ["n", 2])])
    values = np.array([[1.5, -256]], ml_dtypes.bfloat16)
    [result] = execute(load(tmp_path), {"X": values})
    assert_array_equal(result["Y"], values, strict=True)
    assert_array_equal(result["WIDE"], floats([1.5, -256]), strict=True)


@pytest.mark.parametrize("config", ["", 'input {name: "X" dims: 1} output [{name: "Y" dims: 1}, {name: "S"}]'])
def test_a_scalar_has_dims_1(tmp_path, config):
    save(
        tmp_path,
        [node("Neg", "X", "Y"), node("Shape", "X", "S")],
        [tensor("X", [])],
        [tensor("Y", []), tensor("S", [0], TensorProto.INT64)],
    )
    [result] = execute(load(tmp_path, config), {"X": floats(2)})
    assert_array_equal(result["Y"], floats(-2), strict=True)
    assert result["S"].size == 0


def test_an_initializer_may_be_an_optional_input(tmp_path):
    save_add_sub(tmp_path, [2], initializers=[numpy_helper.from_array(floats(10, 10), "B")])
    backend = load(tmp_path, 'input {name: "B" optional: true}')
    assert execute(backend, {"A": floats(1, 2)})[0]["SUM"].tolist() == [11, 12]
    assert execute(backend, {"A": floats(1, 2), "B": floats(1, 1)})[0]["SUM"].tolist() == [2, 3]


def test_sequence_controls_and_state_pass_through(tmp_path):
    nodes = [node("Mul", "STATE_IN READY", "kept"), node("Add", "kept X", "STATE_OUT"), node("Neg", "STATE_OUT", "Y")]
    inputs, outputs = (
        [tensor(n, ["n", 1]) for n in names] for names in (("X", "READY", "STATE_IN"), ("Y", "STATE_OUT"))
    )
    save(tmp_path, nodes, inputs, outputs)
    config = """sequence_batching {
        control_input {name: "READY" control {kind: CONTROL_SEQUENCE_READY fp32_false_true: [0, 1]}}
        state {input_name: "STATE_IN" output_name: "STATE_OUT" data_type: TYPE_FP32 dims: 1}
    }"""
    request = {"X": floats([1]), "READY": floats([1]), "STATE_IN": floats([5])}
    with_state, without = execute(load(tmp_path, config), request, request, outputs=[["Y", "STATE_OUT"], []])
    assert with_state == {"Y": -6, "STATE_OUT": 6}
    assert without == {"Y": -6}


def test_a_failed_run_names_the_cause(tmp_path):
    table = numpy_helper.from_array(floats(1, 2), "table")
    save(
        tmp_path,
        [node("Gather", "table I", "Y")],
        [tensor("I", ["n", 1], TensorProto.INT64)],
        [tensor("Y", ["n", 1])],
        [table],
    )
    with pytest.raises(ServingError, match=r"onnx runtime error.*out of data bounds") as raised:
        execute(load(tmp_path), {"I": np.array([[7]])})
    assert raised.value.code == Code.INVALID_ARGUMENT


def test_threads_follow_the_budget_and_do_not_spin(tmp_path):
    save_add_sub(tmp_path)
    options = load(tmp_path, parameters(intra_op_thread_count=0), threads=3)._session.get_session_options()
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    assert options.graph_optimization_level.name == "ORT_ENABLE_ALL"


def test_parameters_set_the_session_options(tmp_path):
    save_add_sub(tmp_path)
    settings = {"session.intra_op.allow_spinning": 1, "memory.enable_memory_arena_shrinkage": "cpu:0"}
    config = parameters(
        intra_op_thread_count=2, inter_op_thread_count=2, execution_mode=1, enable_mem_pattern=0, **settings
    )
    backend = load(tmp_path, config + " optimization {graph {level: -1}}")
    options = backend._session.get_session_options()
    assert (options.intra_op_num_threads, options.enable_mem_pattern) == (2, False)
    assert (options.execution_mode.name, options.graph_optimization_level.name) == ("ORT_PARALLEL", "ORT_ENABLE_BASIC")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "1"
    assert execute(backend, {"A": floats([1, 2]), "B": floats([1, 2])})[0]["SUM"].tolist() == [[2, 4]]


@pytest.mark.parametrize("key", ["intra_op_thread_count", "execution_mode"])
def test_a_bad_parameter_is_named(tmp_path, key):
    save_add_sub(tmp_path)
    with pytest.raises(ServingError, match=f"{key} of model 'm' must be .* not 'many'"):
        load(tmp_path, parameters(**{key: "many"}))


@pytest.mark.parametrize(
    ("filename", "config"), [("model.onnx/model.onnx", ""), ("net.onnx", 'default_model_filename: "net.onnx"')]
)
def test_other_places_for_the_file(tmp_path, filename, config):
    save_add_sub(tmp_path, filename=filename)
    assert execute(load(tmp_path, config), {"A": floats([1, 2]), "B": floats([1, 2])})[0]["SUM"].tolist() == [[2, 4]]


def test_a_missing_or_broken_file(tmp_path):
    (tmp_path / "1").mkdir()
    with pytest.raises(ServingError, match=r"unable to find '1/model\.onnx'"):
        load(tmp_path)
    (tmp_path / "1/model.onnx").write_text("not a model")
    with pytest.raises(ServingError, match=r"unable to load model 'm'.*Protobuf parsing failed"):
        load(tmp_path)


@pytest.mark.parametrize("filename", ["model.onnx", "model.onnx/model.onnx"])
def test_external_weights(tmp_path, filename):
    weights = [numpy_helper.from_array(floats(1, 2), "W")]
    x, y = tensor("X", ["n", 2]), tensor("Y", ["n", 2])
    save(tmp_path, [node("Add", "X W", "Y")], [x], [y], weights, filename, external_weights=True)
    assert execute(load(tmp_path), {"X": floats([10, 20])})[0]["Y"].tolist() == [[11, 22]]
    next(tmp_path.rglob("weights.bin")).unlink()
    with pytest.raises(ServingError, match=r"unable to load model 'm'.*weights\.bin"):
        load(tmp_path)
