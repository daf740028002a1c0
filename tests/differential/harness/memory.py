"""The client's side of a system shared-memory region."""

import os
from dataclasses import dataclass
from pathlib import Path

from tests.differential.harness.answers import Answer
from tests.differential.harness.steps import Step

KEY = f"/trimaran-differential-{os.getpid()}"
ALIAS = KEY + "-alias"  # the same memory under another key, for a second region
SIZE_BYTES = 8192
FILE, ALIAS_FILE = Path("/dev/shm" + KEY), Path("/dev/shm" + ALIAS)


@dataclass(frozen=True)
class Memory(Step):
    """Plays the inner steps while the region exists, and answers with what it holds afterwards."""

    content: bytes
    shares_files = True

    def play(self, target):
        FILE.write_bytes(self.content.ljust(SIZE_BYTES, b"\0"))
        ALIAS_FILE.hardlink_to(FILE)
        try:
            for step in self.inner:
                yield from step.play(target)
            yield self, Answer(body=FILE.read_bytes().rstrip(b"\0").hex())
        finally:
            FILE.unlink()
            ALIAS_FILE.unlink()

    def leaves(self, content):
        return self.holds(content.rstrip(b"\0").hex())
