"""Keeps the state for the next control: one row for each revision and each other field, so a change writes little."""

import logging
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from time import time_ns

import msgspec

from trimaran.control.revision import Revision
from trimaran.control.state import State

logger = logging.getLogger(__name__)

_FIELDS = [each for each in msgspec.structs.fields(State) if each.name != "revisions"]
_WORKER_FIELDS = [each for each in _FIELDS if each.name in ("last_id", "dismissed")]
_LOCK_TIMEOUT_S = 0.1


class StateFile:
    """It outlives a kill at any moment. A crash of the host may damage it, so it never holds the wanted state alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[str | int, bytes] = {}  # by a field's name or a revision's id
        self._unwritten: set[str | int] = set()
        self._has_failed = False

    def restore(self, *, may_have_predecessor: bool = False) -> State:
        """If the state is lost, ids start from the clock, so that they differ from those of surviving workers."""
        try:
            state = self._read()
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            logger.warning("%s cannot be read, so the models are loaded afresh: %s", self._path, error)
            self._path.unlink(missing_ok=True)
            self._rows, state, may_have_predecessor = {}, State(), True
        state.begin_epoch(time_ns() // 1_000_000 if may_have_predecessor else 0)
        return state

    def save(self, state: State, revisions: Iterable[Revision], *, all_fields: bool) -> None:
        """`revisions` are those that may have changed or gone. What cannot be written now is tried again next time."""
        for field in _FIELDS if all_fields else _WORKER_FIELDS:
            self._put(field.encode_name, getattr(state, field.name))
        for revision in revisions:
            if revision.id in state.revisions:
                self._put(revision.id, revision)
            else:
                self._rows.pop(revision.id, None)
                self._unwritten.add(revision.id)
        if not self._unwritten:
            return
        try:
            self._write()
        except sqlite3.Error as error:
            if not self._has_failed:
                logger.error("cannot save the state, so a restart of control would forget recent changes: %s", error)
            self._has_failed = True
        else:
            self._unwritten, self._has_failed = set(), False

    def _put(self, key: str | int, value: object) -> None:
        if (row := msgspec.msgpack.encode(value)) != self._rows.get(key):
            self._rows[key] = row
            self._unwritten.add(key)

    def _read(self) -> State:
        if self._path.exists():
            with closing(self._open()) as database:
                self._rows = dict(database.execute("SELECT key, value FROM state ORDER BY key"))
        fields = {key: msgspec.Raw(row) for key, row in self._rows.items() if isinstance(key, str)}
        revisions = {key: msgspec.Raw(row) for key, row in self._rows.items() if isinstance(key, int)}
        return msgspec.msgpack.decode(msgspec.msgpack.encode({**fields, "revisions": revisions}), type=State)

    def _write(self) -> None:
        with closing(self._open()) as database, database:
            for key in self._unwritten:
                if key in self._rows:
                    database.execute("REPLACE INTO state VALUES (?, ?)", (key, self._rows[key]))
                else:
                    database.execute("DELETE FROM state WHERE key = ?", (key,))

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_S)
        try:
            database.executescript(
                "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS state (key PRIMARY KEY, value)"
            )
        except sqlite3.Error:
            database.close()
            raise
        return database
