"""Unpacks an environment that conda-pack, or plain tar, has packed."""

import gzip
import logging
import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from trimaran.model.errors import invalid
from trimaran.worker.environments.tools import run_tool

logger = logging.getLogger(__name__)


def unpack(archive: Path, folder: Path) -> None:
    logger.info("unpacking the environment %s", archive.name)
    try:
        with tarfile.open(archive) as members:
            _extract(members, folder)
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError):
        raise invalid(f"'{archive.name}' is not a whole tar archive; pack or upload it again, as .tar.gz") from None
    except (ValueError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise invalid(f"'{archive.name}' cannot be unpacked: {error}; pack it again") from None
    prefix = find_prefix(folder)
    if (prefix / "bin/conda-unpack").is_file() and (prefix / "bin/python").exists():
        run_tool([prefix / "bin/python", prefix / "bin/conda-unpack"], prefix, "conda-unpack failed")


def find_prefix(folder: Path) -> Path:
    """conda-pack puts an environment at the top of its archive, and `tar` usually one folder down."""
    entries = [entry for entry in folder.iterdir() if (entry / "bin").is_dir()]
    return entries[0] if len(entries) == 1 and not (folder / "bin").is_dir() else folder


def _extract(members: tarfile.TarFile, folder: Path) -> None:
    """A venv's links point outside it, so they are allowed. They are made last, and nothing is made through one."""
    links: dict[Path, str] = {}
    for member in members:
        path = _inside(folder, member.name)
        if member.isdir():
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.issym():
            links[path] = member.linkname
        elif member.islnk():
            original = _inside(folder, member.linkname)
            if original in links:
                links[path] = links[original]
            elif original.is_file():
                os.link(original, path)
            else:
                raise ValueError(f"{member.name!r} is a link to a file that it lacks")
        elif member.isfile() and (content := members.extractfile(member)):
            with path.open("wb") as output:
                shutil.copyfileobj(content, output)
            path.chmod(member.mode & 0o755 | 0o600)
            os.utime(path, (member.mtime, member.mtime))  # or every .pyc would be stale
    for path, target in links.items():
        path.symlink_to(target)  # each folder above it is a real one by now, so a link in its place fails here


def _inside(folder: Path, name: str) -> Path:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"{name!r} leads outside its folder")
    return folder / relative
