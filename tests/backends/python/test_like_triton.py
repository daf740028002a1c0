"""The same model tries the API out in real Triton and in the harness, and must see the same."""

import json
import shutil
from pathlib import Path

import pytest

from tests.backends.python import observer
from tests.backends.python.models import DECOUPLED, ONE, X_TO_Y
from tests.support.server import Server
from trimaran.testing import ModelHarness

MODELS = {
    "observer": (observer.__file__, X_TO_Y + 'output {name: "REPORT" data_type: TYPE_STRING dims: [1]}'),
    "repeat": (Path(__file__).parents[2] / "differential/models/repeat.py", X_TO_Y + DECOUPLED),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name, (file, config) in MODELS.items():
        (repository / name / "1").mkdir(parents=True)
        shutil.copy(file, repository / name / "1/model.py")
        (repository / name / "config.pbtxt").write_text(f'backend: "python" instance_group {{kind: KIND_CPU}} {config}')
    return repository


@pytest.fixture(scope="module")
def tritons(repository):
    request = {"inputs": [{"name": "X", "datatype": "INT32", "shape": [1], "data": [1]}]}
    with Server.triton(repository) as triton:
        return json.loads(triton.json("/v2/models/observer/infer", request)["outputs"][0]["data"][0])


@pytest.fixture(scope="module")
def ours(repository):
    stubs = {"repeat": lambda inputs: ({"Y": [value]} for value in inputs["X"])}
    with ModelHarness(repository / "observer", models=stubs) as model:
        return json.loads(model.infer(ONE, outputs=["REPORT"])["REPORT"].item())


def test_every_public_name_of_tritons_exists(tritons, ours):
    assert "Tensor.as_numpy" in tritons["names"]
    assert set(tritons["names"]) - set(ours["names"]) == set()


@pytest.mark.parametrize("trial", observer.TRIALS)
def test_a_trial(tritons, ours, trial):
    assert ours["trials"][trial] == tritons["trials"][trial]
