"""Built environments, by key. Workers share them through locks on files, which end with their holders."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimaran.host.content_cache import locked


class EnvironmentCache:
    """In a key's folder, `env` is the environment, and `size` is written once that is whole."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    @contextmanager
    def use(self, key: str, build: Callable[[Path], None]) -> Iterator[Path]:
        """An environment cannot be moved, so `build` makes it in its place."""
        home = self._folder / key
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        home.mkdir(exist_ok=True)
        (home / "building").touch()
        with locked(home, fcntl.LOCK_SH):
            with locked(home / "building"):
                if not (home / "size").exists():
                    _build(home, build)
                    self._evict()
                (home / "size").touch()
            yield home / "env"

    def _evict(self) -> None:
        """Removes the least recently used, but none that is in use."""
        entries = []
        for record in self._folder.glob("*/size"):
            with suppress(OSError, ValueError):
                entries.append((record.stat().st_mtime_ns, int(record.read_text()), record.parent))
        held_bytes = sum(size_bytes for _, size_bytes, _ in entries)
        for _, size_bytes, home in sorted(entries):
            if held_bytes <= self._limit_bytes:
                break
            with suppress(OSError), locked(home, fcntl.LOCK_EX | fcntl.LOCK_NB):
                (home / "size").unlink()
                shutil.rmtree(home / "env")
                held_bytes -= size_bytes


def _build(home: Path, build: Callable[[Path], None]) -> None:
    prefix = home / "env"
    shutil.rmtree(prefix, ignore_errors=True)  # what a killed builder left
    try:
        prefix.mkdir()
        build(prefix)
        (home / "size").write_text(str(sum(path.lstat().st_size for path in prefix.rglob("*"))))
    except BaseException:
        (home / "size").unlink(missing_ok=True)
        shutil.rmtree(prefix, ignore_errors=True)
        raise
