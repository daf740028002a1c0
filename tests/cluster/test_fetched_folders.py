"""A node's fetcher against control's file calls, with only the transport left out."""

import asyncio
import os
import shutil
from collections import Counter

import pytest

from trimaran.cluster.fetched_folders import FetchedFolders
from trimaran.control import node_files
from trimaran.host.content_cache import ContentCache
from trimaran.model.errors import ServingError, unavailable
from trimaran.repository import walk
from trimaran.wire.proto.control_pb2 import ListFilesRequest, ReadFileRequest


class Control:
    def __init__(self, folder):
        self.folder, self.counts, self.restart_at = str(folder), Counter(), None
        self._restart()

    def _restart(self):
        self._files = node_files.NodeFiles(lambda: {self.folder})

    async def call(self, method, request):
        self.counts[method] += 1
        if self.counts["ReadFile"] == self.restart_at:
            self._restart()
            raise unavailable("control is away")
        return await self._files.calls[method](request)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(node_files, "CHUNK_BYTES", 4)
    folder = tmp_path / "snapshot/m"
    (folder / "1/empty").mkdir(parents=True)
    (folder / "1/weights").write_bytes(b"0123456789")
    (folder / "1" / os.fsdecode(b"run\xff")).touch(0o755)
    return folder


def fetch(tmp_path, control, times=1, between=lambda: None):
    async def one(folders):
        key, files = await folders.describe(control.folder, with_neighbours=True)
        between()
        return await folders.fetch(control.folder, key, files)

    async def run():
        shutil.rmtree(tmp_path / "node", ignore_errors=True)
        folders = FetchedFolders(tmp_path / "node", control, ContentCache(tmp_path / "cache", 1000))
        return await asyncio.gather(*(one(folders) for _ in range(times)))

    (copy,) = set(asyncio.run(run()))
    return copy


def tree(folder):
    return {
        path.relative_to(folder): path.is_file() and (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
    }


def test_instances_share_one_download_and_a_later_node_uses_the_cache(tmp_path, model):
    for reads in (3, 0):
        control = Control(model)
        assert tree(fetch(tmp_path, control, times=3)) == tree(model)
        assert control.counts["ReadFile"] == reads


def test_a_download_goes_on_after_a_restart_of_control(tmp_path, model):
    control = Control(model)
    control.restart_at = 2
    assert tree(fetch(tmp_path, control)) == tree(model)


def test_a_damaged_cache_is_mended(tmp_path, model):
    control = Control(model)
    fetch(tmp_path, control)
    for entry in (tmp_path / "cache/files").iterdir():
        entry.write_bytes(b"rubbish")
    for _ in range(2):
        assert tree(fetch(tmp_path, control)) == tree(model)
        assert control.counts["ReadFile"] == 6


def test_a_file_that_does_not_match_its_hash_leaves_nothing(tmp_path, model):
    with pytest.raises(ServingError, match="'m/1/weights' does not match its hash"):
        fetch(tmp_path, Control(model), between=lambda: (model / "1/weights").write_bytes(b"9876543210"))
    assert not list((tmp_path / "node").iterdir())


def test_neighbours_come_along_unless_they_are_models_or_too_large(tmp_path, model, monkeypatch, caplog):
    monkeypatch.setattr(walk, "NEIGHBOURS_BYTES", 10)
    for name, content in {"big/data": "x" * 11, "common/util.py": "x = 1", "other/1/model.py": ""}.items():
        (model.parent / name).parent.mkdir(parents=True)
        (model.parent / name).write_text(content)
    assert {path.name for path in fetch(tmp_path, Control(model)).parent.iterdir()} == {"m", "common"}
    assert "'big' is not sent to nodes" in caplog.text


def test_control_hands_out_only_a_revisions_files(tmp_path, model):
    (tmp_path / "private").write_text("x")
    for method, request in [
        ("ListFiles", ListFilesRequest(folder=str(tmp_path))),
        ("ReadFile", ReadFileRequest(folder=str(model), path=b"../private")),
        ("ReadFile", ReadFileRequest(folder=str(model), path=bytes(tmp_path / "private"))),
    ]:
        with pytest.raises(ServingError, match=r"no longer loaded|has no file"):
            asyncio.run(Control(model).call(method, request))


def test_revisions_share_a_file_s_storage_until_a_model_writes_to_it(tmp_path, model):
    async def three_copies():
        control = Control(model)
        folders = FetchedFolders(tmp_path / "node", control, ContentCache(tmp_path / "cache", 1000))
        copies = []
        for version in "234":
            (model / version).mkdir()
            control._restart()
            key, files = await folders.describe(control.folder, with_neighbours=False)
            copies.append(await folders.fetch(control.folder, key, files) / "1/weights")
            if version == "3":
                copies[-1].write_bytes(b"the model's own")
        return copies

    first, second, third = asyncio.run(three_copies())
    assert first.samefile(second)
    assert third.read_bytes() == b"0123456789"
