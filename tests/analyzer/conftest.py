import shutil
from pathlib import Path

import pytest

from tests.support.server import Server

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def analyzer_models(tmp_path_factory):
    repository = tmp_path_factory.mktemp("analyzer")
    shutil.copytree(Path(__file__).with_name("models"), repository, dirs_exist_ok=True)
    for folder in ("model_repository/running_mean", "load_tests/model_files/simulated_gpu"):
        shutil.copytree(ROOT / folder, repository / Path(folder).name)
    return repository


@pytest.fixture(scope="module")
def trimaran(analyzer_models):
    with Server(analyzer_models) as server:
        yield server
