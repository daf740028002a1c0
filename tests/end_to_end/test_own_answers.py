"""Through one real server: a model's answer is its framework's own, or a refusal that names the cause."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import NamedTuple

import lightgbm
import numpy as np
import pytest
import torch
import xgboost
from numpy.testing import assert_allclose
from tritonclient.utils import InferenceServerException

from tests.backends.contract.client import Client
from tests.backends.python.models import HEADER
from tests.backends.pytorch.torch_models import file_in, parameter, save_script, tensors
from tests.support.server import Server

X = np.random.default_rng(0).standard_normal((200, 2), np.float32)
X[::3, 0] = 0
WHOLE_BATCHES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }\n"
FEATURES_TO_SCORE = "max_batch_size: 200\n" + tensors("input", "input__0") + tensors("output", "output__0", 1)
ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step { model_name: "zeros" model_version: -1
    input_map { key: "input__0" value: "input__0" } output_map { key: "output__0" value: "output__0" } } }"""
CARELESS = """\
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", x(request)[:1].astype(np.float64))]) for request in requests]
"""


class Found(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor


class Detector(torch.nn.Module):
    def forward(self, x):
        return Found(x + 100, x / 10)


class RowCounter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(1))

    def forward(self, x):
        self.rows += x.shape[0]
        if bool((x < 0).any()):
            raise ValueError("negative")
        return x * 0 + self.rows


@pytest.fixture(scope="module")
def forests():
    noise = np.arange(len(X)) % 2
    stopped = xgboost.XGBClassifier(early_stopping_rounds=5, n_jobs=1)
    stopped.fit(X[:120], noise[:120], eval_set=[(X[120:], noise[120:])], verbose=False)
    settings = {"zero_as_missing": True, "verbose": -1, "num_threads": 1}
    return stopped, lightgbm.train(settings, lightgbm.Dataset(X, X[:, 0] + 5 * (X[:, 0] == 0)), 10)


@pytest.fixture(scope="module")
def server(tmp_path_factory, forests):
    root = tmp_path_factory.mktemp("models")
    forests[0].save_model(file_in(root / "stopped", "xgboost.json"))
    for name in ("zeros", "column"):
        forests[1].save_model(file_in(root / name, "model.txt"))
    ov = import_module("trimaran.backends.openvino").openvino
    x = ov.opset13.parameter([-1, 1], ov.Type.i64, name="X")
    graph = ov.Model([ov.opset13.add(x, np.int64(1), name="Y")], [x])
    ov.save_model(graph, file_in(root / "successor", "model.xml"))
    with warnings.catch_warnings(action="ignore"):
        save_script(root / "detector", Detector())
        save_script(root / "counter", RowCounter())
    file_in(root / "careless", "model.py").write_text(HEADER + CARELESS)
    (root / "around" / "1").mkdir(parents=True)
    configs = {
        "stopped": FEATURES_TO_SCORE + parameter("predict_proba", "true"),
        "zeros": FEATURES_TO_SCORE,
        "column": FEATURES_TO_SCORE.replace("dims: [1]", "dims: [1] reshape { shape: [] }"),
        "around": FEATURES_TO_SCORE.replace("dims: [1]", "dims: [-1]") + ENSEMBLE,
        "detector": tensors("input", "x", 1) + tensors("output", "scores boxes", 1),
        "counter": WHOLE_BATCHES + tensors("input", "x", 1) + tensors("output", "y", 1),
        "careless": "max_batch_size: 4\n" + tensors("input", "X", 1) + tensors("output", "Y Z", 1),
    }
    for name, config in configs.items():
        (root / name / "config.pbtxt").write_text(config)
    with Server(root) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


def test_forests_give_their_librarys_values_in_tritons_shape(client, forests):
    amounts = forests[1].predict(X).astype(np.float32)
    expected = {"stopped": forests[0].predict_proba(X)[:, 1], "zeros": amounts}
    for name, values in (expected | dict.fromkeys(("column", "around"), amounts[:, None])).items():
        assert_allclose(client.run(name, {"input__0": X})["output__0"], values, atol=1e-5, err_msg=name, strict=True)


def test_openvino_gives_the_exact_sum_or_refuses(client):
    assert [each.tolist() for each in client.run("successor", {"X": np.int64([[2**30]])}).values()] == [[[2**30 + 1]]]
    for value in (1767225600000, 2**31 - 1):
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*cannot compute model 'successor'"):
            client.run("successor", {"X": np.int64([[value]])})


def test_a_named_tuples_fields_reach_the_outputs_of_their_names(client):
    outputs = client.run("detector", {"x": np.float32([5])})
    assert {name: array.item() for name, array in outputs.items()} == {"scores": 0.5, "boxes": 105}


def test_a_module_with_state_sees_each_row_once(server):
    def send(value):
        request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [value]}]}
        return server.http("/v2/models/counter/infer", request)

    with ThreadPoolExecutor(3) as threads:
        assert [status for status, _ in threads.map(send, [1, -1, 1])] == [500] * 3
        assert [json.loads(body)["outputs"][0]["data"] for _, body in threads.map(send, [1, 1, 1])] == [[6]] * 3


def test_outputs_that_differ_from_the_config_are_passed_on_and_logged_once(server, client):
    for rows in (2, 2, 3):
        outputs = client.run("careless", {"X": np.full((rows, 1), 7, np.float32)})
        assert {name: (array.dtype, array.tolist()) for name, array in outputs.items()} == {"Y": (np.float64, [[7]])}
    for phrase in ("has type FP64, but its config calls for FP32", "has shape [1,1], but", "did not give output 'Z'"):
        assert server.log.count(phrase) == 1, phrase
