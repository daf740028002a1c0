import os
from itertools import count
from pathlib import Path

import pytest
from google.protobuf import text_format

from trimaran.model.errors import Code, ServingError
from trimaran.repository.snapshot import Snapshot
from trimaran.wire.proto.model_config_pb2 import ModelConfig

FILES = {"config.pbtxt": b"", "labels.txt": b"cat", "1/model.py": b"one", "2/model.py": b"two"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def contents(snapshot):
    files = (path for path in snapshot.folder.rglob("*") if not path.is_dir())
    found = {str(path.relative_to(snapshot.folder)): path.read_bytes() for path in files}
    assert set(found) == set(snapshot.manifest.files)
    return found


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "models" / "m", FILES)


@pytest.fixture
def new(tmp_path):
    numbers = count()
    return lambda: Snapshot(tmp_path / "snapshots" / str(next(numbers)) / "m")


def test_a_copy_is_whole_and_does_not_follow_later_changes(model, new):
    more = {"1/weights": os.urandom(3 * 1024 * 1024 + 1), "1/tool": b"", os.fsdecode(b"\xff"): b"odd name"}
    write(model, more)
    (model / "1" / "tool").chmod(0o755)
    (model / "empty").mkdir()
    snapshot = new()
    snapshot.copy(model, ())
    write(model, {"1/model.py": b"changed"})
    assert contents(snapshot) == FILES | more
    assert (snapshot.folder / "empty").is_dir()
    assert os.access(snapshot.folder / "1" / "tool", os.X_OK)


def test_litter_is_left_out_anywhere_and_named_entries_only_at_the_top(model, new):
    write(model, {"1/__pycache__/model.pyc": b"", ".git/HEAD": b"", "1/.DS_Store": b"", "1/2/kept": b""})
    snapshot = new()
    snapshot.copy(model, {"2"})
    assert set(contents(snapshot)) == {"config.pbtxt", "labels.txt", "1/model.py", "1/2/kept"}


def test_links_are_followed_and_those_that_lead_nowhere_are_passed_over(model, new, tmp_path):
    outside = write(tmp_path / "outside", {"weights": b"w"})
    links = {"folder": outside, "again": outside, "file": outside / "weights"}
    for name, target in (links | {"broken": "absent", "itself": "itself", "1/up": ".."}).items():
        (model / name).symlink_to(target)
    os.mkfifo(model / "pipe")
    snapshot = new()
    snapshot.copy(model, ())
    write(outside, {"weights": b"changed"})
    assert contents(snapshot) == FILES | dict.fromkeys(["folder/weights", "again/weights", "file"], b"w")


def test_a_config_map_s_files_are_copied_once(tmp_path, new):
    mount = tmp_path / "mount"
    write(mount / "..2026_01_01", FILES)
    (mount / "..data").symlink_to("..2026_01_01")
    for name in ("config.pbtxt", "labels.txt", "1", "2"):
        (mount / name).symlink_to(f"..data/{name}")
    snapshot = new()
    snapshot.copy(mount, ())
    assert contents(snapshot) == FILES


def test_neighbours_are_reached_from_the_copy_though_the_repository_s_path_is_relative(model, new, monkeypatch):
    write(model.parent, {"common/words.txt": b"shared"})
    monkeypatch.chdir(model.parents[1])
    snapshot = new()
    snapshot.copy(Path("models/m"), ())
    snapshot.link_neighbours(Path("models/m"))
    assert (snapshot.folder / "1/../../common/words.txt").read_bytes() == b"shared"


def test_nodes_get_the_neighbours_of_the_load_and_a_reload_sees_their_changes(model, new):
    snapshots = []
    for code in (b"old", b"old", b"new"):
        write(model.parent, {"common.py": code})
        snapshot = new()
        snapshot.reuse(str(each.folder) for each in snapshots[:1])
        snapshot.copy(model, ())
        snapshot.copy_neighbours(model)
        snapshot.seal(checks_rewritten=False)
        snapshots.append(snapshot)
    assert [(each.folder / "../common.py").read_bytes() for each in snapshots] == [b"old", b"old", b"new"]
    assert [bool(each.outdated) for each in snapshots] == [False, False, True]


def test_files_that_are_sent_equal_files_that_are_copied(model, new):
    sent, copied = new(), new()
    sent.write(FILES)
    copied.copy(model, ())
    assert (contents(sent), sent.digest(ModelConfig(), 1)) == (FILES, copied.digest(ModelConfig(), 1))
    assert contents(copied) == FILES


@pytest.mark.parametrize("name", ["../escaped", "1/../../escaped", "{tmp}/escaped", "", ".", "a\0b"])
def test_a_sent_file_cannot_leave_the_folder(new, tmp_path, name):
    with pytest.raises(ServingError, match="leads out of the model's folder"):
        new().write({name.format(tmp=tmp_path): b""})
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("names", [["1", "1/model.py"], ["1/model.py", "1"], ["1", "1/a/b"], ["x" * 300]])
def test_sent_names_that_no_folder_can_hold_are_the_sender_s_mistake(new, names):
    with pytest.raises(ServingError, match=f"the file name '{names[-1]}'") as raised:
        new().write(dict.fromkeys(names, b""))
    assert raised.value.code == Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("files", "config", "is_same"),
    [
        ({"1/model.py": b"changed"}, "", False),
        ({"1/added": b""}, "", False),
        ({"labels.txt": b"dog"}, "", False),
        ({"configs/params.json": b"{}"}, "", False),
        ({"trimaran.yaml": b"threads: 1"}, "", True),  # a rollout compares its keys
        ({"007/weights": b""}, "", False),  # no version, with its leading zero
        ({"3": b"a file, so no version"}, "", False),
        ({"1/model.py": b"cat", "labels.txt": b"one"}, "", False),
        ({}, "max_batch_size: 2", False),
        ({}, 'parameters { key: "k" value { string_value: "v" } }', False),
        ({"2/model.py": b"changed", "30/model.py": b""}, "", True),
        ({"config.pbtxt": b"# a comment", "configs/other.pbtxt": b""}, "", True),
        ({}, "instance_group { count: 3 } version_policy { all {} }", True),
    ],
)
def test_the_digest_covers_what_decides_a_version_s_answers(new, files, config, is_same):
    before, after = new(), new()
    before.write(FILES)
    after.write(dict(reversed((FILES | files).items())))
    changed = text_format.Parse(config, ModelConfig())
    assert (before.digest(ModelConfig(), 1) == after.digest(changed, 1)) == is_same
    assert changed == text_format.Parse(config, ModelConfig())


def test_versions_with_no_files_still_differ(new):
    snapshot = new()
    snapshot.write({})
    assert snapshot.digest(ModelConfig(), 1) != snapshot.digest(ModelConfig(), 2)
