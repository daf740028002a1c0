"""The output file, which is also the record of what is done: a line for each row of the input, in order.

Each line carries a checksum of its row and the model. So a run that is killed needs no other file to resume, and
another input is never taken for the one that was begun.
"""

import base64
import fcntl
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from trimaran.analyzer.rows import Line
from trimaran.model.errors import ServingError, invalid
from trimaran.model.tensor import Tensor, to_array

_LINE_START = b'{"line":'


class _Entry(msgspec.Struct, omit_defaults=True):
    line: int
    checksum: str
    id: str | int | None = None
    outputs: dict[str, Any] | None = None
    error: str | None = None


class _Written(msgspec.Struct):
    """As much of an entry as resuming needs."""

    checksum: str
    error: str | None = None


_read_written = msgspec.json.Decoder(_Written).decode


class OutputFile:
    def __init__(self, file: BinaryIO, path: Path, model_path: str) -> None:
        self.rows = 0
        self.failures = 0
        self._file, self._path = file, path
        self._seed = zlib.crc32(model_path.encode())

    def resume(self, lines: Iterator[Line]) -> None:
        """Takes the lines that are done, and drops half a line that a kill left. Other files are left untouched."""
        self._file.seek(0)
        end = 0
        for text in self._file:
            if not text.endswith(b"\n") and text[: len(_LINE_START)] == _LINE_START[: len(text)]:
                break
            try:
                entry = _read_written(text)
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise self._refusal(f"its line {self.rows + 1} was not written by `trimaran infer`") from None
            if (line := next(lines, None)) is None or entry.checksum != self._checksum(line):
                raise self._refusal(f"its line {self.rows + 1} answers another input or another model")
            self.rows += 1
            self.failures += entry.error is not None
            end += len(text)
        self._file.truncate(end)

    def rewind(self, rows: int) -> None:
        """Keeps only so many."""
        self._file.seek(0)
        self.rows, self.failures, end = rows, 0, 0
        for text in islice(self._file, rows):
            self.failures += _read_written(text).error is not None
            end += len(text)
        self._file.truncate(end)

    def entry(self, line: Line, row_id: str | int | None, outcome: dict[str, Any] | str) -> bytes:
        """For the outputs by name, or an error."""
        entry = _Entry(line[0], self._checksum(line), _encodable(row_id) if isinstance(row_id, str) else row_id)
        if isinstance(outcome, str):
            entry.error = _encodable(outcome)
        else:
            entry.outputs = outcome
        return msgspec.json.encode(entry) + b"\n"

    def write(self, entry: bytes, has_failed: bool) -> None:
        with self._writing():
            self._file.write(entry)
        self.rows += 1
        self.failures += has_failed

    def flush(self, *, to_disk: bool = False) -> None:
        with self._writing():
            self._file.flush()
            if to_disk:
                os.fsync(self._file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise invalid(f"cannot write '{self._path}': {error.strerror}") from error

    def _checksum(self, line: Line) -> str:
        return f"{zlib.crc32(line[1].encode(errors='surrogateescape'), self._seed):08x}"

    def _refusal(self, reason: str) -> ServingError:
        return invalid(f"cannot resume '{self._path}': {reason}; remove it to start again, or name another --output")


@contextmanager
def open_output(path: Path, model_path: str) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise invalid(f"--output must be a plain file, so that a run can resume, and '{path}' is not")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise invalid(f"cannot write '{path}': {error.strerror}") from error
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise invalid(f"another run is writing '{path}'; wait for it, or name another --output") from None
        output_file = OutputFile(file, path, model_path)
        yield output_file
        output_file.flush(to_disk=True)
    finally:
        with suppress(OSError):  # a full disk has been reported already
            file.close()


def json_values(tensor: Tensor) -> Any:
    """Nested lists. Bytes that are not text become {"b64": ...}, and NaN and the infinities become their names."""
    array = to_array(tensor)
    if tensor.datatype == "BYTES":
        return np.vectorize(_text, [object])(array).tolist()
    if tensor.datatype.startswith(("FP", "BF")) and not np.isfinite(array := array.astype(np.float64)).all():
        return np.vectorize(_float, [object])(array.astype(object)).tolist()
    return array.tolist()


def _text(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _float(value: float) -> float | str:
    return value if math.isfinite(value) else {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(value)]


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
