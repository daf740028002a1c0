"""What is the OpenVINO backend's own. The contract suite has the rest."""

import os
import subprocess
import sys
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.driver import Driver
from trimaran.model.errors import ServingError

WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32)
X = np.random.default_rng(1).standard_normal((3, 64), np.float32)


@pytest.fixture(scope="module")
def ov():
    return import_module("trimaran.backends.openvino").openvino


@pytest.fixture
def model(tmp_path):
    return Driver("openvino", tmp_path)


@pytest.fixture
def save(ov, model):
    def save(shape, compute=lambda x: ov.opset13.matmul(x, WEIGHTS, False, False), element="f32", names=("Y",)):
        x = ov.opset13.parameter(shape, getattr(ov.Type, element), name="X")
        graph = ov.Model([ov.opset13.result(compute(x))], [x])
        graph.output().tensor.set_names(set(names))
        ov.save_model(graph, model.version / "model.xml", compress_to_fp16=False)

    return save


def test_a_fixed_batch_is_made_variable(model, save):
    save([1, 64])
    assert model.complete()["max_batch_size"] == 0
    assert_allclose(model.load("max_batch_size: 4").run(X=X)["Y"], X @ WEIGHTS, atol=1e-4)


def test_a_batch_that_must_stay_fixed_is_padded(model, save):
    save([4, 64])
    model.load("max_batch_size: 4", SKIP_OV_DYNAMIC_BATCHSIZE="YES", ENABLE_BATCH_PADDING="YES")
    assert model.backend._compiled.input().shape[0] == 4
    assert_allclose(model.run(X=X)["Y"], X @ WEIGHTS, atol=1e-4)
    with pytest.raises(ServingError, match="its batch is fixed at 4"):
        model.load("max_batch_size: 5", SKIP_OV_DYNAMIC_BATCHSIZE="YES")


def test_reshape_io_layers(ov, model, save):
    save([1, 2], ov.opset13.negative)
    config = 'input {name: "X" dims: [3, -1]}'
    with pytest.raises(ServingError, match="the model expects 2 dimensions"):
        model.load(config)
    assert_array_equal(model.load(config, RESHAPE_IO_LAYERS="yes").run(X=X)["Y"], -X)
    save([1, 64])
    with pytest.raises(ServingError, match="cannot give it the config's shapes"):
        model.load('input {name: "X" dims: [1, 5]}', RESHAPE_IO_LAYERS="yes")


def test_any_name_of_a_tensor_serves(model, save):
    save([-1, 64], names=("Y", "logits"))
    assert list(model.load().run(X=X)) == ["Y"]
    assert list(model.load('output {name: "logits"}').run(X=X)) == ["logits"]


@pytest.mark.parametrize(
    ("element", "values"),
    [
        ("bf16", np.array([[1.5, -3e20]], ml_dtypes.bfloat16)),
        ("string", np.array([["héllo".encode(), b""], [b"\xff", b"a b"]], object)),
    ],
)
def test_types_that_numpy_lacks(model, save, element, values):
    save([-1, 2], lambda x: x, element, names=["X"])
    assert_array_equal(model.load().run(X=values)["X"], values, strict=True)


@pytest.mark.parametrize(
    ("operation", "arguments", "exact", "inexact"),
    [
        ("add", [np.int64(1)], 2**30 + 1, 2**31 - 1),
        ("subtract", [np.int64(2**30)], -5, -(2**30) - 5),
        ("multiply", [np.int64(100_001)], 20_001, 100_000),
        ("divide", [np.int64(1)], 2**24 - 1, 2**24 + 1),
        ("reduce_sum", [[1], True], 2**22 + 1, 2**30 + 1),
        ("cum_sum", [np.int64(1)], 2**22 + 1, 2**30 + 1),
    ],
)
def test_int64_arithmetic_is_exact_or_refused(ov, model, save, operation, arguments, exact, inexact):
    save([-1, -1], lambda x: getattr(ov.opset13, operation)(x, *arguments), "i64")
    x = np.int64([[exact, exact]])
    if operation in ("reduce_sum", "cum_sum"):
        expected = x.cumsum(1)[:, -1 if operation == "reduce_sum" else 0 :]
    else:
        expected = getattr(np, operation)(x, *arguments)
    model.load()
    with pytest.raises(ServingError, match=r"meets a value of \d+ or more; serve the model with the onnxruntime"):
        model.run(X=np.int64([[inexact, inexact]]))
    assert_array_equal(model.run(X=x)["Y"], expected)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_64_bit_input_passes_whole_or_is_refused(ov, model, save, dtype):
    save([-1, 2], lambda x: ov.opset13.gather(x, [1, 0], 1), np.dtype(dtype).kind + "64")
    assert_array_equal(model.load().run(X=dtype([[2**31 - 1, 0]]))["Y"], dtype([[0, 2**31 - 1]]), strict=True)
    with pytest.raises(ServingError, match="input 'X' has a value beyond 32 bits"):
        model.run(X=dtype([[2**31, 0]]))


def test_a_cast_to_int64_is_exact_or_refused(ov, model, save):
    save([-1], lambda x: ov.opset13.convert(x, "i64"))
    model.load('input {name: "X" dims: -1}')
    assert [model.run(X=np.float32(x))["Y"].tolist() for x in ([1e9], [])] == [[10**9], []]
    with pytest.raises(ServingError, match="meets a value of 2147483648 or more"):
        model.run(X=np.float32([1e12]))


def test_a_wide_constant_is_refused_unless_it_only_means_no_bound(ov, model, save):
    save([-1, 1], lambda x: ov.opset13.gather(np.int64([2**40, 1]), x, 0), "i64")
    with pytest.raises(ServingError, match=r"its constant '.*' has a value beyond 32 bits"):
        model.load()
    save([-1, 2], lambda x: ov.opset13.slice(x, [1], np.int64([2**63 - 1]), [1], [1]), "i64")
    assert model.load().run(X=np.int64([[3, 4]]))["Y"].tolist() == [[4]]


def test_fp64_is_rounded_only_when_a_precision_is_given(ov, model, save):
    save([-1, 1], ov.opset13.negative, "f64")
    with pytest.raises(ServingError, match=r"'X' is FP64.*`precision: fp32`"):
        model.load()
    assert_array_equal(model.load(precision="fp32").run(X=np.float64([[0.5]]))["Y"], np.float64([[-0.5]]), strict=True)


def test_a_string_that_would_lose_its_end_is_refused(model, save):
    save([-1, 1], lambda x: x, "string", names=["X"])
    with pytest.raises(ServingError, match="ends in a zero byte"):
        model.load().run(X=np.array([[b"a\0"]], object))


def test_a_scalar_may_have_dims_1(ov, model, save):
    save([], ov.opset13.negative)
    model.load('input {name: "X" dims: 1} output {name: "Y" dims: 1}')
    assert_array_equal(model.run(X=np.float32([2]))["Y"], np.float32([-2]), strict=True)


def test_a_later_run_leaves_earlier_responses_alone(ov, model, save):
    save([-1, 20_000], ov.opset13.negative)
    ones = np.ones((1, 20_000), np.float32)
    first = model.load().run(X=ones)
    model.run(X=ones * 5)
    assert_array_equal(first["Y"], -ones)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_run_never_gives_the_last_runs_answer(ov, model, save, threads):
    save([-1, -1], lambda x: ov.opset13.add(x, ov.opset13.transpose(x, [1, 0])))
    assert_array_equal(model.load(threads=threads).run(X=X[:, :3])["Y"], X[:, :3] + X[:, :3].T)
    with pytest.raises(ServingError, match=r"OpenVINO error in model 'm'.*mismatch"):
        model.run(X=X[:, :2])


def test_an_input_that_is_left_out_is_not_taken_from_the_last_request(ov, model):
    a, b = (ov.opset13.parameter([1], ov.Type.f32, name=name) for name in "AB")
    ov.save_model(ov.Model([ov.opset13.result(ov.opset13.add(a, b))], [a, b]), model.version / "model.xml")
    model.load('input {name: "B" optional: true}').run(A=np.float32([1]), B=np.float32([42]))
    with pytest.raises(ServingError, match="input 'B' must be sent"):
        model.run(A=np.float32([0]))


def test_a_request_does_not_see_the_state_of_the_last(ov, model):
    x = ov.opset13.parameter([1], ov.Type.f32, name="X")
    total = ov.opset13.add(ov.opset6.read_value(ov.opset13.constant(np.float32([0])), "total"), x, name="Y")
    graph = ov.Model([ov.opset13.result(total)], [ov.opset6.assign(total, "total")], [x])
    ov.save_model(graph, model.version / "model.xml")
    model.load()
    assert [list(model.run(X=np.float32([2])).values()) for _ in range(2)] == [[2], [2]]
    with pytest.raises(ServingError, match="a sequence would lose it"):
        model.load("sequence_batching {}")


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"HINT_BF16": "YES"}])
def test_bfloat16_is_used_only_when_asked_for(ov, model, save, caplog, options):
    save([-1, 64])
    assert_allclose(model.load().run(X=X)["Y"], X @ WEIGHTS, atol=1e-4)
    error = np.abs(model.load(**options).run(X=X)["Y"] - X @ WEIGHTS).max()
    assert error < 0.5
    assert (error > 1e-3) != ("this CPU lacks the precision" in caplog.text)


def test_threads_follow_the_budget(model, save):
    save([-1, 64])
    for options, threads in (({"threads": 1}, 1), ({"threads": 2}, 2), ({"threads": 2, "INFERENCE_NUM_THREADS": 1}, 1)):
        used = model.load(**options).backend._compiled.get_property("INFERENCE_NUM_THREADS")
        assert used == min(threads, len(os.sched_getaffinity(0)))


def test_another_device_is_refused(model, save):
    save([-1, 64])
    with pytest.raises(ServingError, match="TARGET_DEVICE of model 'm' must be one of CPU, not 'GPU'"):
        model.load(TARGET_DEVICE="GPU")


@pytest.mark.parametrize("size_bytes", [None, 100], ids=["missing", "truncated"])
def test_damaged_weights(model, save, size_bytes):
    save([-1, 64])
    weights = model.version / "model.bin"
    os.truncate(weights, size_bytes) if size_bytes else weights.unlink()
    with pytest.raises(ServingError, match=r"(?i)cannot read 'model\.xml'.*(weights|bin)"):
        model.load()


@pytest.mark.slow
def test_the_telemetry_package_is_never_loaded():
    script = "import sys, trimaran.backends.openvino; print([m for m in sys.modules if 'openvino_telemetry.' in m])"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == "[]"
