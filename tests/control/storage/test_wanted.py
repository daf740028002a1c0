"""The format of --state-dir is promised for ever: `saved_format_1` is never edited, and must always be read."""

import asyncio
import shutil
import stat
from itertools import count
from pathlib import Path

import pytest

from trimaran.control.storage.wanted import WantedCanary, WantedModel, WantedState
from trimaran.model.errors import ServingError
from trimaran.model.options import ServerOptions

SAMPLE = Path(__file__).with_name("saved_format_1")


def opened(folder):
    return WantedState(ServerOptions(state_dir=str(folder)))


@pytest.fixture
def copy_of(tmp_path):
    """The lock lasts as long as the process, so a restart is a copy."""
    numbers = count()
    return lambda folder: shutil.copytree(folder, tmp_path / f"copy{next(numbers)}")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_format_1_is_read_and_written_as_it_always_was(copy_of, encoding, newline):
    folder, text = copy_of(SAMPLE), (SAMPLE / "wanted.json").read_text()
    (folder / "wanted.json").write_text(text, encoding, newline=newline)
    saved = opened(folder)
    digest = "5feceb66ffc86f38d952786c6d696c79c2dbc239dd4e91b46729d73a27fb57e9"
    canary = WantedCanary(version=3, digest=digest, state="rolled back", step=1, reason="too many errors")
    assert saved.models == {
        "retired": WantedModel(loaded=False),
        "scaled": WantedModel(loaded=True, instances=2),
        "sent": WantedModel(loaded=True, config='{"backend": "identity"}', upload="0123456789abcdef" * 2),
        "split": WantedModel(weights={1: 90, 2: 10}, canary=canary),
    }
    assert saved.uploaded_files("sent") == {"1/weights.txt": b"weights\n"}
    assert (folder / "wanted.json").read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2, "models": []}', "has format 2, and this release reads up to 1"),
        ("", "cannot read .*wanted.json"),
        ('{"format": 1, "models": {"m": {"load', "cannot read .*wanted.json"),
        ('{"models": {}}', "missing required field `format`"),
        ('{"format": 1, "models": {"m": {"instance": 2}}}', "unknown field `instance`"),
        ('{"format": 1, "models": {"m": {"upload": "../.."}}}', "upload"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_and_left_alone(copy_of, text, message):
    folder = copy_of(SAMPLE)
    (folder / "wanted.json").write_text(text)
    with pytest.raises(ServingError, match=message):
        opened(folder)
    assert (folder / "wanted.json").read_text() == text
    assert list(folder.glob("uploads/*/1/weights.txt"))


def test_changes_made_at_once_all_outlive_a_restart_and_are_private(tmp_path, copy_of):
    folder = tmp_path / "new" / "state"
    saved = opened(folder)

    async def change():
        await asyncio.gather(*(saved.update(f"m{number}", instances=number) for number in range(10)))
        await saved.forget("m9")

    asyncio.run(change())
    assert opened(copy_of(folder)).models == {f"m{number}": WantedModel(instances=number) for number in range(9)}
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir()))


def test_a_second_server_is_refused(tmp_path):
    opened(tmp_path)
    with pytest.raises(ServingError, match="another server uses"):
        opened(tmp_path)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ServingError, match="name a writable folder"):
        opened(tmp_path / "file")


def test_an_upload_is_kept_only_while_it_is_wanted(tmp_path, copy_of):
    folder = tmp_path / "state"
    saved = opened(folder)

    async def send(content, is_loaded):
        async with saved.keeping_upload("m", {"1/file": content}) as upload:
            crashed = copy_of(folder)
            if is_loaded:
                await saved.update("m", upload=upload)
        return crashed

    asyncio.run(send(b"first", True))
    asyncio.run(send(b"second", True))
    crashed = asyncio.run(send(b"broken", False))
    assert opened(crashed).uploaded_files("m") == saved.uploaded_files("m") == {"1/file": b"second"}
    assert len(list(folder.glob("uploads/*"))) == len(list(crashed.glob("uploads/*"))) == 1
    asyncio.run(saved.forget("m"))
    assert not list(folder.glob("uploads/*"))
