"""TorchScript and model.py, in this process."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.backends.onnx_models import execute
from tests.backends.pytorch.torch_models import file_in, load, parameter, save_script, tensors
from trimaran.backends import Code, ServingError
from trimaran.backends.python.model_file import ModelModules

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")]

BATCHED = "max_batch_size: 8\n"
X_TO_Y = BATCHED + tensors("input", "x") + tensors("output", "y")
X = np.float32([[1, 2]])


def answer(backend, **inputs):
    return {name: array.tolist() for name, array in execute(backend, inputs)[0].items()}


class Difference(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor, scale: torch.Tensor | None = None):
        return x - y, x if scale is None else x * scale


@pytest.mark.parametrize(
    ("inputs", "x", "y"), [("y x", "x", "y"), ("b__1 a__0", "a__0", "b__1"), ("first second", "first", "second")]
)
def test_tritons_three_naming_conventions(tmp_path, inputs, x, y):
    save_script(tmp_path, Difference())
    backend = load(tmp_path, BATCHED + tensors("input", inputs) + tensors("output", "OUT__1 OUT__0"))
    assert answer(backend, **{x: X * 3, y: X}) == {"OUT__0": [[2, 4]], "OUT__1": [[3, 6]]}


def test_a_traced_model_with_tritons_switches(tmp_path):
    torch.jit.trace(torch.nn.Sequential(torch.nn.ReLU()), torch.ones(1, 2)).save(file_in(tmp_path, "model.pt"))
    keys = "DISABLE_OPTIMIZED_EXECUTION", "ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING", "ENABLE_CACHE_CLEANING"
    backend = load(tmp_path, X_TO_Y + "".join(parameter(key, "true") for key in keys))
    assert not torch._C._get_graph_executor_optimize()
    assert answer(backend, x=np.float32([[-1, 2]])) == {"y": [[0, 2]]}
    with pytest.raises(ServingError, match=r"list its inputs and outputs in config\.pbtxt"):
        load(tmp_path)


def test_an_optional_input_that_is_not_sent_takes_its_default(tmp_path):
    save_script(tmp_path, Difference())
    backend = load(tmp_path, BATCHED + tensors("input", "x y scale") + tensors("output", "OUT__1"))
    assert answer(backend, x=X, y=X) == {"OUT__1": [[1, 2]]}
    assert answer(backend, x=X, y=X, scale=X) == {"OUT__1": [[1, 4]]}


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        (tensors("input", "x"), "the model needs input 'y'"),
        (tensors("input", "x y", datatype="STRING"), r"as List\[str\], but argument 'x' of forward is Tensor"),
        (tensors("input", "x y") + parameter("INFERENCE_MODE", "perhaps"), "INFERENCE_MODE .* must be true or false"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_at_load(tmp_path, inputs, problem):
    save_script(tmp_path, Difference())
    with pytest.raises(ServingError, match=problem):
        load(tmp_path, inputs + tensors("output", "OUT__0"))


@pytest.mark.parametrize(
    ("outputs", "problem"),
    [
        (tensors("output", "OUT__2"), "unexpected inference output 'OUT__2', allowed outputs are: OUTPUT__0, OUTPUT"),
        (
            tensors("output", "z", datatype="FP16"),
            "expects datatype TYPE_FP16 for output 'z', model provides TYPE_FP32",
        ),
        (tensors("output", "z", datatype="STRING"), "expects datatype TYPE_STRING"),
    ],
)
def test_outputs_that_do_not_fit_fail_the_run(tmp_path, outputs, problem):
    save_script(tmp_path, Difference())
    with pytest.raises(ServingError, match=problem):
        answer(load(tmp_path, BATCHED + tensors("input", "x y") + outputs), x=X, y=X)


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words], torch.tensor([len(words)]).expand(len(words) // 2, 1)


def test_strings_reach_the_model_as_one_list_for_the_batch(tmp_path):
    save_script(tmp_path, Shout())
    config = tensors("input", "words", datatype="STRING") + tensors("output", "loud", "-1", "STRING")
    backend = load(tmp_path, BATCHED + config + tensors("output", "count", "1", "INT64"))
    first, second = execute(backend, {"words": np.array([["a", "é"]])}, {"words": np.array([["", "b"], ["c", "d"]])})
    assert first["loud"].tolist() == [[b"a!", "é!".encode()]]
    assert second["loud"].tolist() == [[b"!", b"b!"], [b"c!", b"d!"]]
    assert first["count"].item() == 6
    with pytest.raises(ServingError, match="'words' must hold UTF-8") as failure:
        execute(backend, {"words": np.array([[b"\xff", b""]], object)})
    assert failure.value.code == Code.INVALID_ARGUMENT


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(20_000))

    def forward(self, x):
        return self.total.add_(x.mul_(2))


def test_a_model_may_edit_its_inputs_and_what_it_has_returned(tmp_path):
    save_script(tmp_path, Accumulator())
    ones = np.ones(20_000, np.float32)
    results = execute(load(tmp_path, tensors("input", "x", "-1") + tensors("output", "y", "-1")), *[{"x": ones}] * 2)
    assert [set(result["y"]) for result in results] == [{2}, {4}]
    assert set(ones) == {1}


class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(2, 2), torch.nn.Dropout(0.9)
        self.layer.load_state_dict({"weight": torch.tensor([[1 / 3, 0.7], [0.1, -1 / 7]]), "bias": torch.zeros(2)})

    def forward(self, x):
        return self.dropout(self.layer(x))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_precision_changes_the_arithmetic_and_not_the_types(tmp_path, precision, dtype):
    save_script(tmp_path, Dense())
    exact = answer(load(tmp_path, X_TO_Y, precision="fp32"), x=X)["y"]
    [mixed] = execute(load(tmp_path, X_TO_Y, precision=precision), {"x": X})
    assert_allclose(exact, [[1 / 3 + 1.4, 0.1 - 2 / 7]], rtol=1e-6)  # so dropout is off
    assert mixed["y"].dtype == np.float32
    assert mixed["y"].tolist() == Dense().eval().to(dtype)(torch.tensor(X, dtype=dtype)).tolist() != exact


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a PyTorch that has no GPU")
def test_what_needs_a_gpu_never_runs_on_the_cpu(tmp_path):
    save_script(tmp_path, Dense())
    with pytest.raises(ServingError, match=r"placed on a GPU, but PyTorch .* KIND_CPU"):
        load(tmp_path, X_TO_Y, kind="GPU")
    with pytest.raises(ServingError, match="tf32 needs a GPU"):
        load(tmp_path, X_TO_Y, precision="tf32")
    assert answer(load(tmp_path, X_TO_Y, kind="MODEL"), x=X) == answer(load(tmp_path, X_TO_Y), x=X)


@pytest.fixture
def from_source(tmp_path):
    def write_and_load(source, config=X_TO_Y, compile_options='{"disable": true}'):
        file_in(tmp_path, "model.py").write_text("import torch\nfrom torch.nn import Identity\n" + source)
        return load(tmp_path, config + parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", compile_options))

    yield write_and_load
    ModelModules(tmp_path / "1").withdraw()


def module(name, forward, body):
    return f"class {name}(torch.nn.Module):\n  def forward(self, {forward}): return {body}\n"


SCALE = module("Scale", "x", "x * self.factor") + (
    "  def __init__(self): super().__init__(); self.factor = torch.nn.Parameter(torch.tensor(1.0))"
)


def test_model_py_takes_its_weights_from_model_pt(tmp_path, from_source):
    torch.save({"factor": torch.tensor(3.0)}, file_in(tmp_path, "model.pt"))
    with pytest.raises(ServingError, match=r"comes from torch\.save.* put the class in a model\.py"):
        load(tmp_path, X_TO_Y)
    assert answer(from_source(SCALE), x=X) == {"y": [[3, 6]]}


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_damaged_weights_are_never_passed_over(tmp_path, from_source, content):
    file_in(tmp_path, "model.pt").write_bytes(content)
    with pytest.raises(ServingError, match=r"model\.pt"):
        from_source(SCALE, X_TO_Y + 'runtime: "model.py"')


@pytest.mark.parametrize(
    ("forward", "body"),
    [
        ("*xs", "xs[0] - xs[1]"),
        ("a, b, /", "a - b"),
        ("**xs", "xs['a__0'] - xs['b__1']"),
        ("xs: dict", "xs['a__0'] - xs['b__1']"),
    ],
)
def test_a_forward_that_takes_anything(from_source, forward, body):
    backend = from_source(module("M", forward, body), BATCHED + tensors("input", "b__1 a__0") + tensors("output", "y"))
    assert answer(backend, a__0=X * 3, b__1=X) == {"y": [[2, 4]]}


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("", "must define a subclass of torch.nn.Module"),
        (module("A", "x", "x") + module("B", "x", "x") + module("_C", "x", "x"), "any of A, B could be the model"),
        ("def broken(:", "model.py: SyntaxError"),
    ],
)
def test_a_model_py_without_one_clear_model(from_source, source, problem):
    with pytest.raises(ServingError, match=problem):
        from_source(source)


@pytest.mark.parametrize(
    ("config", "state"),
    [
        ("", [True, 1]),
        (parameter("INFERENCE_MODE", "false") + parameter("INTRA_OP_THREAD_COUNT", 3), [False, 3]),
        (parameter("NUM_THREADS", 2), [True, 2]),
    ],
)
def test_parameters_reach_pytorch(from_source, config, state):
    source = module("M", "x", "torch.tensor([[torch.is_inference_mode_enabled(), torch.get_num_threads()]]).float()")
    assert answer(from_source(source, X_TO_Y + config), x=X) == {"y": [state]}


def test_model_py_goes_through_torch_compile(from_source):
    source = module("M", "x", "x * (2 if torch.compiler.is_compiling() else 1)")
    assert answer(from_source(source, compile_options='{"backend": "eager"}'), x=X) == {"y": [[2, 4]]}
    with pytest.raises(ServingError, match="must be a JSON object"):
        from_source(source, compile_options="[]")


def test_running_out_of_memory_fails_only_the_batch(from_source):
    source = "def spend(x):\n  if x.sum() > 5: raise torch.OutOfMemoryError('tried 9 GiB')\n  return x\n"
    backend = from_source(source + module("M", "x", "spend(x)"))
    with pytest.raises(ServingError, match="out of memory: tried 9 GiB") as failure:
        answer(backend, x=X * 2)
    assert failure.value.code == Code.RESOURCE_EXHAUSTED
    assert answer(backend, x=X) == {"y": [[1, 2]]}
