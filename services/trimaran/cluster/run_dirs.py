"""Clears away the private folders of servers that were killed with all their processes."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from trimaran.cluster.content_cache import locked


def remove_abandoned(parent: Path) -> None:
    """A server locks its folder before it writes its options there, and holds the lock for as long as it lives."""
    for folder in parent.glob("trimaran-" + "[a-z0-9_]" * 8):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and (folder / "options.json").is_file():
                with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)
