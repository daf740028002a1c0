"""The wait for a revision's workers, after it has come from another scheduler."""

import asyncio
from collections.abc import Callable, Iterable

# A worker comes once it has finished the batch that it runs.
_TIMEOUT_S = 30


class IncomingWorkers:
    def __init__(self, worker_ids: Iterable[str], ended: Callable[[], None]) -> None:
        """`ended` is called once: when the last has come or been replaced, or the time is up."""
        self._awaited = set(worker_ids)
        self._ended = ended
        self._timer = asyncio.get_running_loop().call_later(_TIMEOUT_S, self.end)

    def arrived(self, worker_id: str) -> None:
        self.keep_only(self._awaited - {worker_id})

    def keep_only(self, worker_ids: Iterable[str]) -> None:
        self._awaited.intersection_update(worker_ids)
        if not self._awaited:
            self.end()

    def end(self) -> None:
        self._timer.cancel()
        self._ended()
