"""A repository that is a folder."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimaran.control.stores.interface import ChooseVersions, ModelIncomplete, StoreUnavailable
from trimaran.control.stores.names import is_litter, is_model_name
from trimaran.model.errors import internal


class LocalRepository:
    def __init__(self, location: str) -> None:
        self.location = location
        self.folder = Path(location)
        self.identity = os.path.realpath(location)

    def models(self) -> list[str]:
        try:
            return sorted(entry.name for entry in self.folder.iterdir() if not is_litter(entry.name) and entry.is_dir())
        except OSError as error:
            raise StoreUnavailable(
                f"failed to open the model repository '{self.location}': {error.strerror}; "
                "name a folder that holds one folder for each model"
            ) from None

    def has(self, model: str) -> bool:
        with suppress(OSError, ValueError):  # a name that the file system cannot hold
            if is_model_name(model) and (self.folder / model).is_dir():
                return True
        if not os.access(self.folder, os.R_OK | os.X_OK):
            self.models()  # says why
        return False

    def fingerprints(self) -> dict[str, str]:
        return {model: _fingerprint(self.folder / model) for model in self.models()}

    @contextmanager
    def checkout(self, model: str, choose_versions: ChooseVersions | None = None) -> Iterator[Path]:
        if not self.has(model):
            raise internal(f"there is no folder named '{model}' in {self.location}")
        folder = self.folder / model
        before = _fingerprint(folder)
        yield folder
        if _fingerprint(folder) != before:
            raise ModelIncomplete(f"the files in '{folder}' changed while they were read; load it once they are whole")


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for facts in _describe(folder, "", frozenset()):
        digest.update(os.fsencode(facts) + b"\0")
    return digest.hexdigest()


def _describe(path: Path, name: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
    """Links are followed. The change time tells of a copy that kept the size and the modification time."""
    try:
        status = path.stat()
        if not stat.S_ISDIR(status.st_mode):
            yield f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        elif (identity := (status.st_dev, status.st_ino)) not in ancestors:
            yield f"{name}/"
            for entry in sorted(path.iterdir()):
                if not is_litter(entry.name):
                    yield from _describe(entry, f"{name}/{entry.name}", ancestors | {identity})
    except OSError as error:
        yield f"{name} {error.errno}"
