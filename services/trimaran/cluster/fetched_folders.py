"""A node's copies of revisions' folders, fetched from control."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf.message import Message

from trimaran.host.content_cache import ContentCache
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.model.manifest import file_hash, stamp
from trimaran.wire.control.client import ControlClient
from trimaran.wire.proto.control_pb2 import FileList, ListFilesRequest, ReadFileRequest
from trimaran.wire.tasks import spawn

_CONTROL_TIMEOUT_S = 600  # for one call, which may hash a large model or wait out a restart of control
_RETRY_S = 0.2


class FetchedFolders:
    """Each copy is named by its content, so that a node's instances of a revision share one."""

    def __init__(self, root: Path, control: ControlClient, cache: ContentCache) -> None:
        self._root = root
        self._control = control
        self._cache = cache
        self._fetches: dict[str, asyncio.Task[None]] = {}  # in progress, by key
        self._fetched: dict[str, dict[bytes, str]] = {}  # by key: the stamp of each file, by its listing
        root.mkdir(mode=0o700, exist_ok=True)

    async def describe(self, folder: str, *, with_neighbours: bool) -> tuple[str, FileList]:
        """The key of the copy of one of control's folders, and what it holds. Raises ServingError."""
        files = await self._call("ListFiles", ListFilesRequest(folder=folder, with_neighbours=with_neighbours))
        return hashlib.sha256(files.SerializeToString(deterministic=True)).hexdigest()[:24], files

    async def fetch(self, folder: str, key: str, files: FileList) -> Path:
        """Raises ServingError or OSError, and then keeps nothing but whole files in the cache."""
        if key not in self._fetches and not (self._root / key).exists():
            self._fetches[key] = asyncio.create_task(self._fetch(folder, key, files))
        if key in self._fetches:
            await asyncio.shield(self._fetches[key])
        return self._root / key / PurePosixPath(folder).name

    def keep_only(self, keys: Collection[str]) -> None:
        self._fetched = {key: files for key, files in self._fetched.items() if key in keys}
        for copy in self._root.iterdir():
            if copy.name not in keys and not copy.name.startswith("."):
                trash = tempfile.mkdtemp(prefix=".", dir=self._root)
                copy.replace(trash)  # at once, so that nobody is given half of it
                spawn(asyncio.to_thread(shutil.rmtree, trash, ignore_errors=True))

    async def _fetch(self, folder: str, key: str, files: FileList) -> None:
        draft = self._root / f".{key}"
        try:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir()
            stamps = {}
            for entry in files.entries:
                relative = PurePosixPath(os.fsdecode(entry.path))
                if relative.is_absolute() or ".." in relative.parts:
                    raise invalid(f"control lists the file '{relative}', which leads out of the model's folder")
                if entry.sha256:
                    listed = entry.SerializeToString(deterministic=True)
                    if not self._link_unchanged(listed, relative, draft):
                        await self._fetch_file(folder, entry, draft / relative)
                    stamps[listed] = stamp(draft / relative, of_copy=True)
                else:
                    (draft / relative).mkdir()
            draft.replace(self._root / key)
            self._fetched[key] = stamps
        finally:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            del self._fetches[key]

    def _link_unchanged(self, listed: bytes, relative: PurePosixPath, draft: Path) -> bool:
        """Revisions share the storage of a file that they have in common, unless a model has written to it."""
        for key, stamps in self._fetched.items():
            if listed in stamps and stamps[listed] == stamp(self._root / key / relative, of_copy=True):
                with suppress(OSError):  # the volume has no hard links
                    (draft / relative).hardlink_to(self._root / key / relative)
                    return True
        return False

    async def _fetch_file(self, folder: str, entry: FileList.Entry, target: Path) -> None:
        def is_whole() -> bool:
            return file_hash(target) == entry.sha256

        # The cache may be on a volume that has outlived a crash, so what it gives is checked too.
        if not await asyncio.to_thread(lambda: self._cache.get(entry.sha256, target) and is_whole()):
            with target.open("wb") as file:
                while file.tell() < entry.size_bytes:
                    request = ReadFileRequest(folder=folder, path=entry.path, offset=file.tell())
                    if not (data := (await self._call("ReadFile", request)).data):
                        break
                    await asyncio.to_thread(file.write, data)
            if not await asyncio.to_thread(is_whole):
                raise invalid(
                    f"'{os.fsdecode(entry.path)}' does not match its hash; if it was being changed, load again"
                )
            await asyncio.to_thread(self._cache.put, entry.sha256, target)
        if entry.is_executable:
            target.chmod(0o755)

    async def _call(self, method: str, request: Message) -> Any:
        async with asyncio.timeout(_CONTROL_TIMEOUT_S):
            while True:
                try:
                    return await self._control.call(method, request)
                except ServingError as error:
                    if error.code != Code.UNAVAILABLE:
                        raise
                await asyncio.sleep(_RETRY_S)
