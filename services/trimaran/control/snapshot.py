"""An immutable copy of a model's folder, so that a replacement worker loads exactly what the first one did."""

import errno
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trimaran.control.config.folder import CONFIG_FILE, SETTINGS_FILE, version_folders
from trimaran.model.errors import invalid
from trimaran.wire.proto.model_config_pb2 import ModelConfig

_CHUNK_BYTES = 1024 * 1024
_BAD_NAME_ERRORS = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


@dataclass
class Snapshot:
    folder: Path  # bears the model's name, inside a folder that is the snapshot's alone
    manifest: dict[PurePosixPath, bytes] = field(default_factory=dict)  # each file's hash

    def copy(self, original: Path, leave_out: Collection[str]) -> None:
        """Links are followed. `leave_out` names entries of the top folder."""
        self.folder.mkdir(parents=True)
        for relative in _walk(original, PurePosixPath(), {original.resolve()}, leave_out):
            source, target = original / relative, self.folder / relative
            if source.is_dir():
                target.mkdir()
                continue
            digest = hashlib.sha256()
            with source.open("rb") as reader, target.open("wb") as writer:
                while chunk := reader.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    writer.write(chunk)
            shutil.copymode(source, target)
            self.manifest[relative] = digest.digest()

    def write(self, files: Mapping[str, bytes]) -> None:
        self.folder.mkdir(parents=True)
        for name, content in files.items():
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name:
                raise invalid(f"the file name '{name}' leads out of the model's folder; use one like '1/model.onnx'")
            try:
                (self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / relative).write_bytes(content)
            except OSError as error:
                if error.errno not in _BAD_NAME_ERRORS:
                    raise
                raise invalid(
                    f"the file name '{name}' is too long, or makes one name both a file and a folder; rename it"
                ) from None
            self.manifest[relative] = hashlib.sha256(content).digest()

    def link_neighbours(self, original: Path) -> None:
        """Python models reach files elsewhere in their repository by paths that start with `..`."""
        for entry in original.parent.iterdir():
            if entry.name != original.name:
                (self.folder.parent / entry.name).symlink_to(entry.absolute())

    def digest(self, config: ModelConfig, version: int) -> str:
        """Covers what decides one version's answers: not other versions, nor how many instances run.

        The caller adds those keys of trimaran.yaml that matter.
        """
        essence = deepcopy(config)
        essence.ClearField("instance_group")
        essence.ClearField("version_policy")
        digest = hashlib.sha256(b"%d\0" % version + essence.SerializeToString(deterministic=True))
        other_versions = (str(other) for other in version_folders(self.folder) if other != version)
        left_out = {CONFIG_FILE, SETTINGS_FILE, "configs", *other_versions}
        for path, file_hash in sorted(self.manifest.items()):
            if path.parts[0] not in left_out:
                digest.update(os.fsencode(path) + b"\0" + file_hash)
        return digest.hexdigest()


def model_files(folder: Path) -> list[PurePosixPath]:
    """Those that a copy would hold."""
    return [each for each in _walk(folder, PurePosixPath(), {folder.resolve()}, ()) if (folder / each).is_file()]


def _walk(
    root: Path, relative: PurePosixPath, ancestors: set[Path], leave_out: Collection[str]
) -> Iterator[PurePosixPath]:
    """Folders come before what they hold. Broken links, link loops and special files are passed over."""
    for entry in sorted((root / relative).iterdir()):
        # A ConfigMap keeps the files that its links lead to in folders named `..something`.
        if entry.name in leave_out or entry.name in ("__pycache__", ".DS_Store", ".git") or entry.name[:2] == "..":
            continue
        if entry.is_file():
            yield relative / entry.name
        elif entry.is_dir() and (real_path := entry.resolve()) not in ancestors:
            yield relative / entry.name
            yield from _walk(root, relative / entry.name, ancestors | {real_path}, ())
