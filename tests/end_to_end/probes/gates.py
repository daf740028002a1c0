"""Files through which a test holds a model at a chosen point and sees who came by. Both sides import this module."""

import os
import time
from contextlib import contextmanager
from pathlib import Path


class Gate:
    """Open unless a test has closed it."""

    def __init__(self, name, folder=None):
        folder = Path(folder or os.environ["PROBE_GATES"])
        self.name = name
        self._bar, self._visits = folder / f"{name}.closed", folder / f"{name}.visits"

    @property
    def is_closed(self):
        return self._bar.exists()

    @property
    def visitors(self):
        """A process id for each arrival."""
        return [int(pid) for pid in self._visits.read_text().split()] if self._visits.exists() else []

    @contextmanager
    def closed(self):
        """Also forgets earlier visitors."""
        self._visits.unlink(missing_ok=True)
        self._bar.touch()
        try:
            yield self
        finally:
            self._bar.unlink()

    def arrive(self):
        with self._visits.open("a") as visits:
            visits.write(f"{os.getpid()}\n")

    def go_through(self, gives_up=lambda: False):
        """False if it gave up waiting."""
        self.arrive()
        while self.is_closed:
            if gives_up():
                return False
            time.sleep(0.01)
        return True
