"""Clears away the private folders of servers that were killed with all their processes."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from trimaran.host.content_cache import locked


class _Options(msgspec.Struct):
    run_dir: str


_read_options = msgspec.json.Decoder(_Options).decode


def remove_abandoned(parent: Path) -> None:
    """A server locks its folder before it writes its options there, and holds the lock for as long as it lives."""
    for folder in parent.glob("trimaran-" + "[a-z0-9_]" * 8):
        with suppress(OSError, msgspec.MsgspecError):
            is_own = folder.lstat().st_uid == os.getuid()
            if is_own and _read_options((folder / "options.json").read_bytes()).run_dir == str(folder):
                with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)
