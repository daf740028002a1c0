"""Hands revisions' folders to the nodes, which share no file system with control."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from trimaran.model.errors import Code, ServingError
from trimaran.model.manifest import file_hash
from trimaran.repository.walk import neighbours, walk
from trimaran.wire.proto.control_pb2 import FileChunk, FileList, ListFilesRequest, ReadFileRequest

CHUNK_BYTES = 4 * 2**20


class _Listing:
    """A revision's folder is hashed once, since it only ever loses the versions that are no longer served."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = asyncio.Lock()
        self._own: list[FileList.Entry] | None = None
        self._neighbours: list[FileList.Entry] | None = None
        self.files: set[bytes] = set()

    async def entries(self, *, with_neighbours: bool) -> list[FileList.Entry]:
        async with self._lock:
            if self._own is None:
                self._own = await self._describe(walk(self._folder))
            if with_neighbours and self._neighbours is None:
                self._neighbours = await self._describe(neighbours(self._folder))
            self._own = await asyncio.to_thread(self._remaining, self._own)
        return self._own + (self._neighbours or [] if with_neighbours else [])

    def _remaining(self, entries: list[FileList.Entry]) -> list[FileList.Entry]:
        return [entry for entry in entries if (self._folder.parent / os.fsdecode(entry.path)).exists()]

    async def _describe(self, paths: Iterator[Path]) -> list[FileList.Entry]:
        entries = await asyncio.to_thread(lambda: [_entry(path, self._folder.parent) for path in paths])
        self.files.update(entry.path for entry in entries if entry.sha256)
        return entries


class NodeFiles:
    def __init__(self, folders_in_use: Callable[[], Collection[str]]) -> None:
        self._folders_in_use = folders_in_use
        self._listings: dict[str, _Listing] = {}
        self.calls: dict[str, Callable[[Any], Awaitable[Any]]] = {"ListFiles": self._list, "ReadFile": self._read}

    async def _list(self, request: ListFilesRequest) -> FileList:
        listing = self._listing(request.folder)
        try:
            return FileList(entries=await listing.entries(with_neighbours=request.with_neighbours))
        except OSError as error:
            raise ServingError(Code.INTERNAL, f"control cannot read the model's files: {error}") from None

    async def _read(self, request: ReadFileRequest) -> FileChunk:
        def read() -> bytes:
            with (Path(request.folder).parent / os.fsdecode(request.path)).open("rb") as file:
                return os.pread(file.fileno(), CHUNK_BYTES, request.offset)

        listing = self._listings.get(request.folder) or self._listing(request.folder)
        try:
            if request.path not in listing.files:  # an earlier control may have listed it
                await listing.entries(with_neighbours=True)
            if request.path not in listing.files:
                raise ServingError(Code.NOT_FOUND, f"the model has no file {os.fsdecode(request.path)!r}")
            return FileChunk(data=await asyncio.to_thread(read))
        except (OSError, OverflowError) as error:
            raise ServingError(Code.INTERNAL, f"control cannot read the model's files: {error}") from None

    def _listing(self, folder: str) -> _Listing:
        in_use = self._folders_in_use()
        self._listings = {each: listing for each, listing in self._listings.items() if each in in_use}
        if folder not in in_use:
            raise ServingError(Code.NOT_FOUND, "the model's revision is no longer loaded")
        return self._listings.setdefault(folder, _Listing(Path(folder)))


def _entry(path: Path, parent: Path) -> FileList.Entry:
    entry = FileList.Entry(path=os.fsencode(path.relative_to(parent)))
    if not path.is_dir():
        entry.sha256, entry.size_bytes = file_hash(path), path.stat().st_size
        entry.is_executable = os.access(path, os.X_OK)
    return entry
