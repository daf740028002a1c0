"""Files kept by what they contain, within a bound. Processes may share the folder, and it may outlive them."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from trimaran.model.options import ServerOptions

_LOW_WATER = 0.9  # of the bound: room is made for more than one file, so that the folder is seldom listed


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Holds a lock on a file or a folder, against other threads and other processes. It ends with its holder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def cache_folder(options: ServerOptions) -> Path:
    return Path(options.model_cache_dir or Path(options.run_dir, "cache"))


class ContentCache:
    """Nothing is written until it is used. Every method blocks, and raises OSError as the disk does."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder = folder
        self._files = folder / "files"
        self._scratch = folder / "scratch"
        self._limit_bytes = limit_bytes
        self._held_bytes: int | None = None  # as last counted, plus what this process has added since
        self._counting = threading.Lock()

    @classmethod
    def of(cls, options: ServerOptions) -> Self:
        return cls(cache_folder(options), options.model_cache_bytes)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's file system. If its process is killed, a later call removes it."""
        self._scratch.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._files.mkdir(exist_ok=True, mode=0o700)
        with locked(self._scratch):
            for other in self._scratch.iterdir():
                with suppress(OSError), locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)

    def get(self, key: str, target: Path, *, share: bool = False) -> bool:
        """Puts the content at `target`, a new file, if it is here. With `share`, `target` must never be written to."""
        entry = self._entry(key)
        try:
            os.utime(entry)
            duplicate(entry, target, share)
        except FileNotFoundError:
            return False
        return True

    def put(self, key: str, source: Path, *, share: bool = False) -> None:
        """Keeps a file, unless it alone exceeds the bound. With `share`, `source` must never be written to again."""
        size_bytes = source.stat().st_size
        if size_bytes > self._limit_bytes:
            return
        with self.scratch() as folder:
            duplicate(source, folder / "new", share)
            with (folder / "new").open("rb") as file:
                os.fsync(file.fileno())  # or a power cut could leave the name with other content
            with self._counting:
                self._make_room(size_bytes)
                (folder / "new").replace(self._entry(key))

    def fetch(self, key: str, target: Path, download: Callable[[BinaryIO], None]) -> None:
        """Leaves a private copy at `target`. If it is not here, `download` writes it, or raises and nothing is kept."""
        if not self.get(key, target):
            with target.open("wb") as file:
                download(file)
            self.put(key, target)

    def clear(self) -> None:
        """Gives the disk its space back."""
        with self._counting:
            self._held_bytes = self._evict(0)

    def _entry(self, key: str) -> Path:
        return self._files / hashlib.sha256(os.fsencode(key)).hexdigest()

    def _make_room(self, size_bytes: int) -> None:
        room_bytes = self._limit_bytes - size_bytes
        if self._held_bytes is None:
            self._held_bytes = self._evict(room_bytes)
        elif self._held_bytes > room_bytes:
            self._held_bytes = self._evict(int(room_bytes * _LOW_WATER))
        self._held_bytes += size_bytes

    def _evict(self, keep_bytes: int) -> int:
        """Removes the least recently used files, and returns the size of the rest."""
        entries = []
        for entry in self._files.glob("*"):
            with suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry))
        held_bytes = sum(size_bytes for _, size_bytes, _ in entries)
        for _, size_bytes, entry in sorted(entries):
            if held_bytes <= keep_bytes:
                break
            entry.unlink(missing_ok=True)
            held_bytes -= size_bytes
        return held_bytes


def duplicate(source: Path, target: Path, share: bool) -> None:
    if share:
        with suppress(OSError):  # some volumes have no hard links
            os.link(source, target)
            return
    shutil.copy(source, target)
