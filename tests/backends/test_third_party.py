"""A backend in a package of its own, which pip installs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import trimaran.backends
from tests.backends.contract.client import Client, assert_same
from tests.support.server import Server

DOCS = Path(__file__).parents[2] / "docs"
WEIGHT, BIAS = np.arange(6, dtype=np.float32).reshape(3, 2), np.float32([0.5, -1])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example, installed, with a witness in each module; and a package whose entry point is broken."""
    source, site = tmp_path_factory.mktemp("source") / "package", tmp_path_factory.mktemp("site")
    shutil.copytree(DOCS / "examples/npz_backend", source)
    install = "install", "--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", *install, f"--target={site}", source], check=True)
    for module in (site / "npz_backend").glob("*.py"):
        with module.open("a") as file:
            file.write("\nopen(f'{__file__}.imported_by.{__import__(\"os\").getpid()}', 'w').close()\n")

    broken = site / "broken-1.0.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (broken / "entry_points.txt").write_text("[trimaran.backends]\nbroken = absent_module:SPEC\n")
    return site


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    (repository / "linear/1").mkdir(parents=True)
    np.savez(repository / "linear/1/model.npz", weight=WEIGHT, bias=BIAS)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    with Server(repository, env={"PYTHONPATH": path}) as server:
        yield server


@pytest.mark.slow
def test_it_is_found_by_its_file_and_served_without_a_config(server):
    features = np.random.default_rng(0).random((5, 3), np.float32)
    with Client(server.grpc_url) as client:
        assert client.get_model_config("linear").config.backend == "npz"
        assert_same(client.run("linear", {"X": features}), {"Y": features @ WEIGHT + BIAS})
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*X must hold finite numbers"):
            client.run("linear", {"X": features * np.inf})


@pytest.mark.slow
def test_control_reads_the_spec_and_only_a_worker_imports_the_runtime(server, site):
    def importers(module):
        return {int(path.suffix[1:]) for path in site.glob(f"npz_backend/{module}.py.imported_by.*")}

    services = {name: server.service(name).pid for name in ("control", "gateway")}
    assert services["control"] in importers("__init__")
    assert importers("runtime")
    assert not importers("runtime") & {server.process.pid, *services.values()}


@pytest.mark.slow
def test_a_broken_entry_point_costs_only_a_warning(server):
    assert re.search(r"backend 'broken' cannot be used.*absent_module", server.log)


def test_the_manual_lists_exactly_the_public_names():
    table = (DOCS / "guides/custom-backends.md").read_text().partition("### The public names")[2].partition("\n#")[0]
    assert sorted(re.findall(r"^\| `(\w+)", table, re.MULTILINE)) == sorted(trimaran.backends.__all__)
