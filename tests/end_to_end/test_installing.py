"""Trimaran works when it is installed, far from its checkout. The dependencies are borrowed, to save time."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.support.server import Server

ROOT = Path(__file__).parents[2]
NO_DOWNLOADS = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def environment(tmp_path):
    """An empty virtual environment that sees every package of ours except Trimaran."""
    home, borrowed = tmp_path / "venv", tmp_path / "borrowed"
    venv.create(home, symlinks=True)
    borrowed.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "trimaran" not in package.name and not package.name.endswith("python_backend_utils"):
            (borrowed / package.name).symlink_to(package)
    Path(sysconfig.get_path("purelib", "venv", {"base": home}), "borrowed.pth").write_text(f"{borrowed}\n")
    code = "import importlib.util; print(importlib.util.find_spec('trimaran'))"
    assert run(home / "bin/python", "-c", code, cwd=home) == "None\n"
    return home


def install(environment, requirement):
    run(environment / "bin/python", "-m", "pip", "install", *NO_DOWNLOADS, requirement, cwd=environment)
    code = "import trimaran, triton_python_backend_utils as a, c_python_backend_utils as b\n"
    code += "for package in trimaran, a, b: print(package.__file__)"
    for file in run(environment / "bin/python", "-c", code, cwd=environment).splitlines():
        assert Path(file).is_relative_to(environment)
    return str(environment / "bin/trimaran")


def check_examples_are_served(trimaran, launcher, cwd):
    run(trimaran, "examples", "my models", cwd=cwd)
    run(trimaran, "check", "my models", cwd=cwd)
    with Server("my models", command=(trimaran, "serve", f"--launcher={launcher}"), cwd=cwd) as server:
        sentences = ("A cat sleeps on the sofa", "A kitten naps on the couch", "Interest rates rose again")
        printed = run(trimaran, "infer", "embed", *sentences, "--json", f"--url={server.http_url}", cwd=cwd)
    cat, kitten, rates = np.array(json.loads(printed)["EMBEDDING"])
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_a_wheel_built_from_the_source_distribution(environment, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", f"--outdir={tmp_path / 'dist'}", ROOT, cwd=tmp_path)
    [wheel] = (tmp_path / "dist").glob("trimaran-*-py3-none-any.whl")
    check_examples_are_served(install(environment, wheel), "ray", tmp_path)


def test_a_git_url(environment, tmp_path):
    """The repository holds the working tree's files, so that a change is tested before it is committed."""
    origin = tmp_path / "origin"
    run("git", "init", "--quiet", "--bare", origin, cwd=tmp_path)
    git = ("git", f"--git-dir={origin}", f"--work-tree={ROOT}", "-c", "user.name=Test", "-c", "user.email=test@invalid")
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Everything", cwd=ROOT)
    check_examples_are_served(install(environment, f"git+{origin.as_uri()}"), "process", tmp_path)
