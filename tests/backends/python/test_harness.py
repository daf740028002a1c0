"""`trimaran.testing` itself."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import triton_python_backend_utils as pb
from tests.backends.onnx_models import save_add_sub
from tests.backends.python.models import BATCHED, DECOUPLED, HEADER, ONE, refusal, returning, told, ys
from trimaran.testing import ModelHarness

ROOT = Path(__file__).parents[3]


def test_the_example_model(monkeypatch):
    monkeypatch.chdir(ROOT / "model_repository" / "add_sub")
    with ModelHarness(".") as model:
        outputs = model.infer({"INPUT0": [[3] * 16], "INPUT1": [[1] * 16]})
    assert {name: array.tolist() for name, array in outputs.items()} == {"OUTPUT0": [[4] * 16], "OUTPUT1": [[2] * 16]}


@pytest.mark.parametrize(
    ("response", "problem"),
    [
        ("pb.InferenceResponse([])", "did not give output 'Y', which its config lists; it gave none"),
        ("pb.InferenceResponse([pb.Tensor('y', x(request))])", r"did not give output 'Y'.*it gave \['y'\]"),
        ("pb.InferenceResponse([pb.Tensor('Y', x(request) / 2)])", "has type FP64, but its config calls for INT32"),
        ("y(x(request)[:1])", r"has shape \[1,1\], but its config calls for \[2,-1\]"),
        ("y(x(request)[:, 0])", r"has shape \[2\], but its config calls for \[2,-1\]"),
    ],
)
@pytest.mark.parametrize("way", ["{}", "request.get_response_sender().send({}, FINAL)"], ids=["returned", "sent"])
def test_outputs_that_differ_from_the_config_fail_the_test(write_model, way, response, problem):
    with ModelHarness(write_model(returning(way.format(response)), BATCHED)) as model:
        for _ in range(2):
            with pytest.raises(AssertionError, match=problem):
                model.infer({"X": [[1], [2]]})


def test_a_stream_may_give_any_rows_but_not_unknown_outputs(load):
    body = """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            sender.send(y([[1], [2]]))
            sender.send(pb.InferenceResponse([pb.Tensor("y", x(requests[0]))] if x(requests[0]).any() else []), FINAL)
    """
    model = load(body, BATCHED + " " + DECOUPLED, check_outputs=True)
    assert [len(outputs.get("Y", ())) for outputs in model.submit({"X": [[0]]})] == [2, 0]
    with pytest.raises(AssertionError, match="did not give output 'Y'"):
        list(model.submit({"X": [[1]]}))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (ROOT / "docs/guides" / "python-models.md").read_text()
    for text, path in re.findall(r"```\w+\n(# (\S+)\n.*?)```", manual, re.DOTALL):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.chdir(tmp_path)
    tests = [value for name, value in runpy.run_path("test_models.py").items() if name.startswith("test_")]
    assert len(tests) == 4
    for test in tests:
        test()


def test_requests_submitted_together_share_batches(load):
    model = load(returning("y(len(requests))"), BATCHED)
    calls = [model.submit({"X": [[1]] * rows}) for rows in (1, 1, 2, 3, 2)]
    assert ys(call.result() for call in reversed(calls)) == [[1], [1], [3], [3], [3]]


@pytest.mark.parametrize(
    ("inputs", "options", "named"),
    [
        ({"X": np.ones(1, np.float32)}, {}, "FP32"),
        ({"X": [[1]]}, {}, "[1,1]"),
        ({"W": [1]}, {}, "W"),
        (ONE, {"outputs": ["Z"]}, "Z"),
    ],
)
def test_requests_are_validated_as_in_the_server(load, inputs, options, named):
    error = refusal(load(returning("y(1)")).submit, inputs, **options)
    assert error.code == pb.TritonError.INVALID_ARG
    assert named in error.message


def test_reshape_applies_both_ways(load):
    fields = "data_type: TYPE_INT32 dims: [4] reshape {shape: [2, 2]}"
    model = load(returning("y(x(request).T)"), tensors=f'input {{name: "X" {fields}}} output {{name: "Y" {fields}}}')
    assert ys([model.infer({"X": [1, 2, 3, 4]})]) == [[1, 3, 2, 4]]


def test_the_test_supplies_a_sequences_controls(load):
    control = '{name: "START" control {kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1]}}'
    model = load(
        returning("tell([t.name() for t in request.inputs()])"), f"sequence_batching {{control_input {control}}}"
    )
    assert told(model.infer({"START": np.ones(1, np.int32), **ONE}, sequence_id=1)) == ["X", "START"]


def test_models_with_the_same_module_names_take_turns_and_leave_nothing(load):
    before = (list(sys.path), sys.argv)
    body = "def execute(self, requests):\n    import helper\n    from .helper import N\n    return [y([helper.N, N])]"
    first, second = (load(body, name=f"m{n}", files={"1/helper.py": f"N = {n}"}) for n in (1, 2))
    assert ys(model.infer(ONE) for model in (first, second, first)) == [[1, 1], [2, 2], [1, 1]]
    first.close()
    assert ys([second.infer(ONE)]) == [[2, 2]]
    second.close()
    refusal(load, "import helper, absent", files={"1/helper.py": ""})
    assert (sys.path, sys.argv) == before
    assert not {"1", "1.model", "helper"} & sys.modules.keys()


def test_versions(load):
    files = {"2/model.py": HEADER + "    def execute(self, requests): return [y(2)]"}
    options = (returning("y(1)"), "version_policy {all {}}")
    assert ys(load(*options, files=files, version=version).infer(ONE) for version in (None, 1)) == [[2], [1]]
    assert "[1, 2], not 3" in refusal(load, *options, version=3).message


def test_what_is_no_python_model(tmp_path):
    save_add_sub(tmp_path / "onnx")
    assert "not a Python model" in refusal(ModelHarness, tmp_path / "onnx").message
    assert "No such file" in refusal(ModelHarness, tmp_path / "absent").message


def test_a_failed_load_keeps_the_models_own_exception(load):
    assert isinstance(refusal(load, "1 / 0").__cause__, ZeroDivisionError)


def test_a_stubs_assertion_fails_the_test_even_if_the_model_recovers(load):
    def strict(inputs):
        assert inputs["X"].item() == 2

    with pytest.raises(AssertionError):
        load(returning("tell(call(request).exec().has_error())"), models={"other": strict}).infer(ONE)


def test_misuse(load):
    body = """
        def execute(self, requests):
            self.sender = requests[0].get_response_sender()
            if x(requests[0]).item():
                self.sender.send(flags=FINAL)
    """
    model = load(body, DECOUPLED, timeout_s=0.01)
    with pytest.raises(ValueError, match="0 unread responses"):
        model.infer(ONE)
    with pytest.raises(TimeoutError, match="neither answered nor ended"):
        model.infer({"X": [0]})
    with pytest.raises(TypeError, match="unknown option 'id'"):
        model.submit(ONE, id="a")
    unread = model.submit(ONE)
    model.close()
    assert refusal(unread.result).code == pb.TritonError.CANCELLED
    with pytest.raises(ValueError, match="closed"):
        model.submit(ONE)
