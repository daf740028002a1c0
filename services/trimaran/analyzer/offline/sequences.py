"""Where a file with sequences can be taken up again.

Not in the middle of one: the server may have seen rows that were never written, or may have lost the sequence.
"""

from collections.abc import Iterator
from contextlib import suppress

from trimaran.analyzer.rows import Line, parse_json
from trimaran.model.errors import ServingError


class Sequences:
    def __init__(self) -> None:
        self.settled_rows = 0  # the most rows that leave no sequence open
        self._open: set[object] = set()

    def follow(self, lines: Iterator[Line]) -> Iterator[Line]:
        for rows, line in enumerate(lines, 1):
            if "sequence_id" in line[1]:
                self._note(line[1])
            if not self._open:
                self.settled_rows = rows
            yield line

    def _note(self, text: str) -> None:
        with suppress(ServingError, KeyError, TypeError):  # a bad row was never sent
            parameters = parse_json(text)["parameters"]
            if sequence_id := parameters["sequence_id"]:
                (self._open.discard if parameters.get("sequence_end") else self._open.add)(sequence_id)
