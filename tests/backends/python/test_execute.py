"""What `execute` is given, what it may return, and how it fails."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import triton_python_backend_utils as pb
from tests.backends.python.models import BATCHED, CODES, ONE, X_TO_Y, refusal, returning, told, ys
from trimaran.model.datatypes import ELEMENT_BYTES, numpy_dtype, to_config_name

TWO_OUTPUTS = X_TO_Y + ' output {name: "Z" data_type: TYPE_INT32 dims: [-1]}'


def tensors(datatype, dims="[-1]"):
    fields = f"data_type: {to_config_name(datatype)} dims: {dims}"
    return f'input {{name: "X" {fields}}} output {{name: "Y" {fields}}}'


@pytest.mark.parametrize("size", [0, 3, 40_000], ids=["empty", "inline", "bulk"])
@pytest.mark.parametrize("datatype", ELEMENT_BYTES)
def test_every_datatype_goes_in_and_out(load, datatype, size):
    model = load(returning('pb.InferenceResponse([pb.Tensor("Y", x(request)[::-1])])'), tensors=tensors(datatype))
    numbers = np.arange(size) % 7
    array = np.array([b"\0\xff" * n for n in numbers], object) if datatype == "BYTES" else numbers
    array = array.astype(numpy_dtype(datatype))
    assert_array_equal(model.infer({"X": array})["Y"], array[::-1], strict=True)


def test_what_a_request_tells(load):
    facts = """tell([request.request_id(), request.correlation_id(), request.flags(), request.timeout(),
        json.loads(request.parameters()), sorted(request.requested_output_names()), request.is_cancelled(),
        [(t.name(), t.shape(), t.is_cpu()) for t in request.inputs()], pb.get_input_tensor_by_name(request, "no")])"""
    model = load(returning(facts), tensors=TWO_OUTPUTS)
    inputs = [["X", [1], True]]
    assert told(model.infer(ONE)) == ["", 0, 0, 0, {}, ["Y", "Z"], False, inputs, None]
    parameters = {"é": "失败", "n": -3, "flag": True}
    options = {"request_id": "r", "sequence_id": "s", "sequence_start": True, "sequence_end": True}
    answer = model.infer(ONE, outputs=["Z"], parameters=parameters, cancel_after=0, **options)
    assert told(answer) == ["r", "s", 3, 0, parameters, ["Z"], True, inputs, None]


@pytest.mark.parametrize("size", [2, 40_000], ids=["inline", "bulk"])
def test_a_model_may_edit_and_keep_its_inputs(load, size):
    model = load("""
        kept = []
        def execute(self, requests):
            x(requests[0])[:] += 1
            self.kept.append(x(requests[0]))
            return [y([array[0] for array in self.kept])]
    """)
    mine = np.zeros(size, np.int32)
    assert ys([model.infer({"X": mine}), model.infer({"X": mine + 5})]) == [[1], [1, 6]]
    assert not mine.any()


def test_only_the_outputs_asked_for_are_sent(load):
    response = 'pb.InferenceResponse([pb.Tensor(name, x(request)) for name in ("Z", "UNLISTED", "Y")])'
    model = load(returning(response), tensors=TWO_OUTPUTS)
    assert list(model.infer(ONE)) == ["Z", "Y"]
    assert list(model.infer(ONE, outputs=["Y"])) == ["Y"]


def test_an_input_passed_on_carries_the_models_edits(load):
    body = """
        def execute(self, requests):
            if requests[0].request_id():
                x(requests[0])[0] = 9
            return [pb.InferenceResponse(requests[0].inputs())]
    """
    model = load(body, tensors=X_TO_Y.replace('"Y"', '"X"'))
    assert [model.infer(ONE, request_id=id)["X"].item() for id in ("", "edit")] == [1, 9]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("np.arange(6, dtype='i4').reshape(2, 3).T", np.array([[0, 3], [1, 4], [2, 5]], "i4")),
        ("np.broadcast_to(np.int32(7), 3)", np.array([7, 7, 7], "i4")),
        ("np.array([1, 2], '>i4')", np.array([1, 2], "i4")),
        ("np.array(5.0)", np.array(5.0)),
        ("np.zeros((2, 0), 'i4')", np.zeros((2, 0), "i4")),
        ("np.ma.array([1, 2], 'i4')", np.array([1, 2], "i4")),
        ("np.array([1], np.longlong)", np.array([1], "i8")),
        ("np.array(['é', '', 3], object)", np.array(["é".encode(), b"", b"3"], object)),
        ("np.array([b'a', b'bcd'])", np.array([b"a", b"bcd"], object)),
        ("np.array([['é', 'b'], ['c', 'd']]).T", np.array([["é".encode(), b"c"], [b"b", b"d"]], object)),
        ("np.ones(2, pb.triton_string_to_numpy('TYPE_BF16'))", np.ones(2, ml_dtypes.bfloat16)),
    ],
)
def test_odd_outputs_pass_through(load, expression, expected):
    model = load(returning(f'pb.InferenceResponse([pb.Tensor("Y", {expression})])'))
    assert_array_equal(model.infer(ONE)["Y"], expected, strict=True)


@pytest.mark.parametrize(
    ("buffer", "view"), [("np.zeros(4, 'i4')", "[::2]"), ("np.zeros(2, object)", "")], ids=["strided", "strings"]
)
def test_a_buffer_that_triton_reads_at_once_may_be_refilled(load, buffer, view):
    body = f"""
        def execute(self, requests):
            buffer, responses = {buffer}, []
            for request in requests:
                buffer[:] = x(request).item()
                responses.append(pb.InferenceResponse([pb.Tensor("Y", buffer{view})]))
            return responses
    """
    model = load(body, BATCHED)
    calls = [model.submit({"X": [[n]]}) for n in (1, 2)]
    assert [int(call.result()["Y"][0]) for call in calls] == [1, 2]


def test_response_parameters(load):
    model = load(returning('pb.InferenceResponse(parameters={"n": 1, "word": "é", "flag": False, "share": 0.5})'))
    assert model.infer(ONE).parameters == {"n": 1, "word": "é", "flag": False, "share": 0.5}


@pytest.mark.parametrize("code", CODES)
def test_an_error_keeps_its_code_and_fails_only_its_request(load, code):
    failure = f'pb.InferenceResponse(request.inputs(), pb.TritonError("失败", pb.TritonError.{code}))'
    model = load(returning(f"y(1) if x(request).item() else {failure}"), BATCHED)
    bad, good = model.submit({"X": [[0]]}), model.submit({"X": [[1]]})
    error = refusal(bad.result)
    assert (error.message, error.code) == ("失败", getattr(pb.TritonError, code))
    assert ys(good) == [[1]]


@pytest.mark.parametrize("prefix", ["", "async "], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("statement", "phrase"),
    [
        ("raise ValueError('it blew up')", "ValueError: it blew up"),
        ("raise pb.TritonModelException('it gave up')", "TritonModelException: it gave up"),
        ("raise ValueError('\\udc80')", "ValueError: \\udc80"),
        ("raise type('Odd', (Exception,), {'__str__': None})()", "Odd"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("return y(1), y(2)", "Expected a list in the execute return, found type '<class 'tuple'>'"),
        ("return [y(1)]", "InferenceRequest(s) size is:2, and InferenceResponse(s) size is:1"),
        ("return [y(1), 'text']", "Expected an 'InferenceResponse' object"),
        ("return None", "dropped a request without finishing it"),
        ("return [None, None]", "dropped a request without finishing it"),
        ("return [pb.InferenceResponse([pb.Tensor('Y', np.zeros(1, 'c8'))])] * 2", "NumPy dtype is not supported"),
        ("return [y(1), pb.InferenceResponse([pb.Tensor('Y', np.array(['\\udc80']))])]", "UnicodeEncodeError"),
    ],
)
def test_a_fault_fails_the_batch_and_the_model_serves_on(load, prefix, statement, phrase):
    body = f"""
        {prefix}def execute(self, requests):
            if len(requests) == 1:
                return [y(7)]
            {statement}
    """
    model = load(body, BATCHED)
    for call in [model.submit({"X": [[1]]}), model.submit({"X": [[2]]})]:
        error = refusal(call.result)
        assert error.message.startswith("Failed to process the request(s) for model 'm_0', message: ")
        assert phrase in error.message
        assert error.code == pb.TritonError.INTERNAL
    assert ys([model.infer({"X": [[1]]})]) == [[7]]


def test_the_traceback_goes_to_the_log_and_not_to_the_client(load, caplog):
    assert "model.py" not in refusal(load(returning("1 / 0")).infer, ONE).message
    assert "1 / 0" in caplog.text


def test_a_model_may_consume_its_list(load):
    model = load("def execute(self, requests): return [y(x(requests.pop(0))) for _ in range(len(requests))]", BATCHED)
    calls = [model.submit({"X": [[n]]}) for n in (1, 2)]
    assert ys(call.result() for call in calls) == [[[1]], [[2]]]


def test_async_steps_share_one_loop_whose_tasks_outlive_a_batch(load):
    model = load("""
        async def initialize(self, args):
            self.questions, self.answers = asyncio.Queue(), asyncio.Queue()
            self.task = asyncio.create_task(self.accumulate())
        async def accumulate(self, total=0):
            while True:
                total += await self.questions.get()
                self.answers.put_nowait(total)
        async def execute(self, requests):
            self.questions.put_nowait(x(requests[0]).item())
            return [y(await self.answers.get())]
    """)
    assert ys(model.infer({"X": [n]}) for n in (1, 2, 3)) == [[1], [3], [6]]
