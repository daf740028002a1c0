"""Finding models, their versions and their files."""

import json
import os
from pathlib import Path

import pytest

from tests.repository.config.models import (
    BATCHED,
    MODEL_PY,
    PLAIN,
    PYTHON,
    assert_says,
    ensemble,
    load,
    python_model,
    refusal,
    step,
    write,
)
from trimaran.model.errors import Code, ServingError
from trimaran.repository.read import ReadOptions, finalize_config, layout_hint, read_model
from trimaran.repository.repository_set import RepositorySet
from trimaran.repository.stores import open_repositories


def sources_of(folders):
    return RepositorySet(open_repositories(map(str, folders), cache=None), namespacing=True)


def find_models(folders):
    sources = sources_of(folders)
    return {name: [Path(origin.location) for origin in sources.find(name)] for name in sources.names()}


def test_litter_is_no_model_and_no_version(tmp_path):
    litter = dict.fromkeys([".git", ".ipynb_checkpoints", "__pycache__", "__MACOSX", "lost+found"])
    litter |= {".DS_Store": b"\0\0\0\1Bud1", "README.md": "", "._config.pbtxt": b"\0\5", "7": "a file"}
    clean = load(python_model(tmp_path / "clean/m"))
    repository = write(tmp_path / "littered", litter)
    write(python_model(repository / "m", files=litter) / "1", litter)
    assert find_models([repository]) == {"m": [repository / "m"]}
    assert load(repository / "m") == clean


def mount_config_map(folder, files):
    """As the kubelet does: each top-level name is a link through `..data` to a dated folder."""
    write(folder / "..2025_01_01_00_00_00.1", files)
    (folder / "..data").symlink_to("..2025_01_01_00_00_00.1")
    for name in {name.split("/")[0] for name in files}:
        (folder / name).symlink_to(f"..data/{name}")


@pytest.mark.parametrize("mounted_as", ["repository", "model"])
def test_a_config_map(tmp_path, mounted_as):
    files = {"config.pbtxt": PLAIN, "1/model.py": MODEL_PY, "trimaran.yaml": "threads: 2"}
    repository = tmp_path / "models"
    if mounted_as == "model":
        mount_config_map(repository / "m", files)
    else:
        mount_config_map(repository, {f"m/{name}": text for name, text in files.items()})
    assert find_models([repository]) == {"m": [repository / "m"]}
    assert load(repository / "m") == load(write(tmp_path / "m", files))


def test_paths_with_spaces_and_other_scripts(tmp_path):
    folder = python_model(tmp_path / "My Models (2)" / "模型 one")
    assert find_models([folder.parent]) == {"模型 one": [folder]}
    assert load(folder).config.name == "模型 one"


def test_a_name_that_is_not_utf8(tmp_path):
    assert_says(refusal(python_model(tmp_path / os.fsdecode(b"caf\xe9"))), r"caf\udce9", "must be UTF-8; rename")


def test_several_repositories(tmp_path):
    folders = [python_model(tmp_path / name) for name in ("one/b", "two/a", "two/b")]
    (tmp_path / "one again").symlink_to("one")
    found = find_models([tmp_path / "one", tmp_path / "two", tmp_path / "one again"])
    assert list(found.items()) == [("a", [folders[1]]), ("b", [folders[0], folders[2]])]


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("file", "Not a directory")])
def test_a_repository_that_cannot_be_opened(tmp_path, name, cause):
    write(tmp_path, {"file": ""})
    assert layout_hint(tmp_path / name) == ""
    with pytest.raises(ServingError, match=f"failed to open the model repository '.*/{name}': {cause}"):
        sources_of([tmp_path / name]).find("m")


@pytest.mark.parametrize("given", [".", "models/m", "models/m/1"])
def test_a_path_on_the_wrong_level_is_answered_with_the_right_one(tmp_path, given):
    repository = python_model(tmp_path / "models/m").parent
    assert layout_hint(repository) == ""
    assert layout_hint(tmp_path / given).endswith(f"'{repository}'")


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 9 } }", [0, 2, 10]),
        ("version_policy { all {} }", [0, 2, 10]),
        ("version_policy { specific { versions: [10, 0] } }", [0, 10]),
    ],
)
def test_the_version_policy(tmp_path, policy, versions):
    files = {f"{name}/model.py": MODEL_PY for name in ("0", "2", "10", "011", "v12", "13.0", "-14", "١٥")}
    loaded = load(write(tmp_path / "m", files | {"config.pbtxt": PLAIN + policy}))
    assert loaded.versions == versions
    assert_says(*loaded.warnings, "m/011", "no leading zeros; rename it to '11'")


def test_an_ensemble_needs_no_version_folder(tmp_path):
    files = {"config.pbtxt": ensemble(step("plain", "X=X", "Y=Y"))}
    assert load(write(tmp_path / "bare/m", files)) == load(write(tmp_path / "m", files | {"1": None}))


@pytest.mark.parametrize(
    ("files", "place", "words"),
    [
        ({"notes.txt": ""}, "m", "this folder is no model"),
        ({"config.pbtxt.txt": PLAIN}, "m", "rename 'config.pbtxt.txt' to 'config.pbtxt'"),
        ({"model.onnx": ""}, "m", "put model.onnx in a folder named 1"),
        ({"config.pbtxt": PLAIN, "v1/model.py": ""}, "m", "at least one version must be available"),
        ({"1/weights.bin": ""}, "m: backend", "Could not determine backend"),
        ({"1/model.dali": ""}, "m: backend", "'dali': it is not supported"),
        ({"config.pbtxt": PLAIN, "1/Model.py": ""}, "m/config.pbtxt: default_model_filename", "mean 'Model.py'?"),
        ({"1/model.onnx": "version https://git-lfs.github.com/spec/v1\n"}, "m/1/model.onnx", "run `git lfs pull`"),
        ({"config.pbtxt": None, "1/model.py": ""}, "m/config.pbtxt", "cannot be read: Is a directory"),
    ],
)
def test_a_folder_that_cannot_be_served(tmp_path, files, place, words):
    assert_says(refusal(write(tmp_path / "m", files)), place, words)


@pytest.mark.parametrize("name", ["config.pbtxt", "trimaran.yaml"])
def test_a_dangling_link_is_not_an_absent_file(tmp_path, name):
    folder = write(tmp_path / "m", {"1/model.py": MODEL_PY})
    (folder / name).symlink_to("gone")
    assert_says(refusal(folder), f"m/{name}", "cannot be read: No such file")


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("config.pbtxt.txt", "rename it to 'config.pbtxt'"),
        ("Config.pbtxt", "rename it to 'config.pbtxt'"),
        ("trimaran.yml", "rename it to 'trimaran.yaml'"),
        ("1/config.pbtxt", "move it up"),
        ("1/trimaran.yaml", "move it up"),
    ],
)
def test_a_file_that_was_meant_to_be_read(tmp_path, name, fix):
    [warning] = load(write(tmp_path / "m", {"1/model.py": MODEL_PY, name: ""})).warnings
    assert_says(warning, f"m/{name}", "ignored", fix)


def test_without_auto_complete_a_config_is_required(tmp_path):
    folder = write(tmp_path / "m", {"1/model.py": MODEL_PY})
    assert_says(refusal(folder, auto_complete=False), "m/config.pbtxt", "every model needs this file")


@pytest.mark.parametrize(("config_name", "max_batch_size"), [("", 0), ("large", 8), ("absent", 0)])
def test_a_named_config_is_preferred_where_it_exists(tmp_path, config_name, max_batch_size):
    folder = python_model(tmp_path / "m", files={"configs/large.pbtxt": BATCHED})
    assert load(folder, config_name=config_name).config.max_batch_size == max_batch_size


def test_what_the_backend_may_complete_is_judged_afterwards(tmp_path):
    options = ReadOptions()
    folder = python_model(tmp_path / "m", PYTHON + 'input { name: "X" }\ndynamic_batching { preferred_batch_size: 8 }')
    source = read_model(folder, options, shown_as=Path("m"))
    completed = load(python_model(tmp_path / "completed/m", BATCHED)).config
    completed.dynamic_batching.CopyFrom(source.config.dynamic_batching)
    assert finalize_config(source, completed, options).dynamic_batching.preferred_batch_size == [8]
    assert not source.config.instance_group

    completed.max_batch_size = 4
    with pytest.raises(ServingError, match=r"^m/config.pbtxt:2: dynamic_batching.preferred_batch_size: "):
        finalize_config(source, completed, options)


def test_an_override_replaces_the_file(tmp_path):
    folder = python_model(tmp_path / "m", "not even a config")
    source = read_model(folder, ReadOptions(), config_json=json.dumps({"max_batch_size": 3}))
    assert (source.config.name, source.config.backend, source.config.max_batch_size) == ("m", "python", 3)


@pytest.mark.parametrize(
    ("config_json", "words"),
    [
        ("{", "invalid JSON"),
        pytest.param("[" * 100_000, "invalid JSON", id="deep"),
        ("[]", "must be a JSON object"),
        ('{"max_batch": 1}', 'no field named "max_batch"'),
        ('{"input": [{"name": "X", "dims": [0]}]}', "input[0].dims: model input 'X' dimension must be"),
    ],
)
def test_a_bad_override(tmp_path, config_json, words):
    with pytest.raises(ServingError) as caught:
        read_model(python_model(tmp_path / "m"), ReadOptions(), config_json=config_json)
    assert_says(caught.value.message, "the config override of 'm'", words)
    assert caught.value.code == (Code.INVALID_ARGUMENT if "dims" in config_json else Code.INTERNAL)  # as in Triton
