"""Lists the files of a model, and those beside a Python model that go with it to other nodes."""

import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from trimaran.repository.config.folder import is_model_folder

logger = logging.getLogger(__name__)

NEIGHBOURS_BYTES = 64 * 2**20


def walk(path: Path, leave_out: Collection[str] = (), ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Each folder, then what it holds. Links are followed, except in a loop. `leave_out` names entries of `path`."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real_path := path.resolve()) not in ancestors:
        yield path
        for entry in sorted(path.iterdir()):
            # A ConfigMap keeps the files that its links lead to in folders named `..something`.
            if entry.name not in (*leave_out, "__pycache__", ".DS_Store", ".git") and not entry.name.startswith(".."):
                yield from walk(entry, (), ancestors | {real_path})


def neighbours(folder: Path) -> Iterator[Path]:
    """What lies beside a Python model in its repository and is not a model, such as a package that models share."""
    left_bytes = NEIGHBOURS_BYTES
    for neighbour in sorted(folder.parent.iterdir()):
        try:
            if neighbour == folder or neighbour.name.startswith(".") or is_model_folder(neighbour):
                continue
            paths = list(walk(neighbour))
            size_bytes = sum(path.stat().st_size for path in paths if path.is_file())
            if not all(os.access(path, os.R_OK) for path in paths):
                raise PermissionError("it cannot all be read")
            if size_bytes > left_bytes:
                raise OSError(f"what lies beside a model may come to {NEIGHBOURS_BYTES >> 20} MiB")
        except OSError as error:
            logger.warning("'%s' is not sent to nodes along with '%s': %s", neighbour.name, folder.name, error)
            continue
        left_bytes -= size_bytes
        yield from paths
