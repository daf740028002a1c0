import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from tarfile import LNKTYPE, SYMTYPE

import pytest

from tests.worker.environments.making import make_tar, make_wheel
from trimaran.model.errors import ServingError
from trimaran.model.options import EnvironmentSpec
from trimaran.worker.environments import requirements
from trimaran.worker.environments.cache import EnvironmentCache
from trimaran.worker.environments.prepare import prepared_environment

PACKED = "$$TRITON_MODEL_DIRECTORY/env.tar.gz"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    return tmp_path / "m"


def prepare(model, path=""):
    spec = EnvironmentSpec(path=path, cache_dir=str(model.parent / "cache"), cache_bytes=10**9)
    with prepared_environment(model, 1, spec) as prefix:
        return prefix


@pytest.mark.slow
def test_a_conda_pack_archive_is_unpacked_and_fixed_up_once(model):
    fix_up = b"import os; open(os.path.dirname(__file__) + '/../fixed', 'a').write('x')"
    make_tar(
        model / "env.tar.gz",
        ("bin/python3", SYMTYPE, sys.executable),
        ("bin/python", LNKTYPE, "bin/python3"),
        ("bin/conda-unpack", fix_up),
        ("lib/same", LNKTYPE, "bin/conda-unpack"),
    )
    prefix = prepare(model, PACKED)
    assert prepare(model, str(model / "env.tar.gz")) == prefix
    assert (prefix / "fixed").read_text() == "x"
    assert (prefix / "lib/same").read_bytes() == fix_up


@pytest.mark.parametrize(
    "members",
    [
        [("../../../../outside/kept", b"x")],
        [("{outside}/kept", b"x")],
        [("door", SYMTYPE, "{outside}"), ("door/kept", b"x")],
        [("door", SYMTYPE, "{outside}"), ("door/new", SYMTYPE, "anything")],
        [("door", SYMTYPE, "{outside}/kept"), ("door", b"x")],
        [("door", LNKTYPE, "{outside}/kept"), ("door", b"x")],
        [("door", SYMTYPE, "{outside}"), ("hard", LNKTYPE, "door/kept"), ("hard", b"x")],
    ],
)
def test_an_archive_writes_nothing_outside_its_folder(model, tmp_path, members):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    members = [[part.format(outside=outside) if isinstance(part, str) else part for part in each] for each in members]
    make_tar(model / "env.tar.gz", *members)
    with pytest.raises(ServingError, match="cannot be unpacked"):
        prepare(model, PACKED)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}
    assert not list(tmp_path.glob("cache/environments/*/env"))


def test_what_is_no_environment_is_named(model):
    archive = model / "env.tar.gz"
    with pytest.raises(ServingError, match="names nothing on this node"):
        prepare(model, PACKED)
    with pytest.raises(ServingError, match="has no bin/python"):
        prepare(model, "$$TRITON_MODEL_DIRECTORY/1")
    make_tar(archive, ("venv/bin/python", SYMTYPE, "/absent/python3"))
    with pytest.raises(ServingError, match="leads to /absent/python3, which this node lacks"):
        prepare(model, PACKED)
    whole = make_tar(archive, ("large", random.randbytes(100_000))).read_bytes()
    for content in (whole[:50_000], b"", b"text"):
        archive.write_bytes(content)
        with pytest.raises(ServingError, match="not a whole tar archive"):
            prepare(model, PACKED)


@pytest.mark.slow
def test_requirements_are_built_again_only_when_they_or_their_wheels_change(model):
    def flavour_in(prefix):
        return subprocess.check_output([prefix / "bin/python", "-c", "import flavour; print(flavour.NAME)"], text=True)

    make_wheel(model / "1/wheels", "first")
    file = model / "1/requirements.txt"
    file.write_text("--no-index\n--find-links=./wheels\nflavour==1.0\n", "utf-16", newline="\r\n")
    first = prepare(model)
    assert flavour_in(first) == "first\n"
    (first / "mark").touch()
    file.write_text("# saved again\n--no-index\n--find-links=./wheels\n\nflavour==1.0 # ours", "utf-8-sig")
    assert (prepare(model) / "mark").exists()
    make_wheel(model / "1/wheels", "second")
    assert flavour_in(prepare(model)) == "second\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--no-index\nflavour\n", "pip cannot install requirements.txt: .* flavour.*\n.*install_requirements"),
        ("-e .\n", "remove the -e"),
    ],
)
def test_requirements_that_cannot_be_installed(model, text, expected):
    (model / "requirements.txt").write_text(text)
    with pytest.raises(ServingError, match=expected):
        prepare(model)


@pytest.mark.parametrize(
    ("text", "is_met"),
    [
        ("", True),
        ("NumPy>=1 # any\nflavour; python_version < '3'", True),
        ("tritonclient[grpc]", True),
        ("numpy<1", False),
        ("numpy\nflavour", False),
        ("ray[rllib]", False),
        ("-r more.txt", False),
    ],
)
def test_whether_the_server_already_meets_the_requirements(model, text, is_met):
    (model / "requirements.txt").write_text(text)
    assert requirements.are_met(model / "requirements.txt") == is_met


def test_workers_that_start_together_share_one_build(tmp_path):
    builds, together = [], threading.Barrier(4)

    def use(_):
        together.wait()
        with EnvironmentCache(tmp_path, 10**9).use(
            "key", lambda prefix: builds.append((prefix / "file").write_text("x"))
        ) as prefix:
            return (prefix / "file").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, range(4))) == ["x"] * 4
    assert len(builds) == 1


def test_the_bound_removes_only_environments_that_nobody_uses(tmp_path):
    cache = EnvironmentCache(tmp_path, 150)

    def build(prefix):
        (prefix / "file").write_bytes(bytes(100))

    with cache.use("in use", build) as in_use:
        with cache.use("idle", build) as idle:
            assert idle.exists()
        with cache.use("new", build) as new:
            assert (in_use.exists(), idle.exists(), new.exists()) == (True, False, True)
    with cache.use("idle", build):
        assert (idle / "file").exists()
