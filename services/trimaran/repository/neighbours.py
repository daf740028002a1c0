"""The files beside a Python model that go with it to other nodes."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from trimaran.repository.config.folder import CONFIG_FILE, version_folders

logger = logging.getLogger(__name__)

NEIGHBOURS_BYTES = 64 * 2**20


def walk(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Folders come before what they hold. Links are followed, except in a loop."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real_path := path.resolve()) not in ancestors:
        yield path
        for inner in sorted(path.iterdir()):
            if inner.name not in ("__pycache__", ".git") and not inner.name.startswith(".."):
                yield from walk(inner, ancestors | {real_path})


def neighbours(folder: Path) -> Iterator[Path]:
    """What lies beside a Python model in its repository and is not a model, such as a package that models share."""
    left_bytes = NEIGHBOURS_BYTES
    for neighbour in sorted(folder.parent.iterdir()):
        try:
            if neighbour == folder or neighbour.name.startswith(".") or _is_model(neighbour):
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


def _is_model(path: Path) -> bool:
    return path.is_dir() and ((path / CONFIG_FILE).exists() or bool(version_folders(path)))
