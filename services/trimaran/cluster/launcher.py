"""How control starts and watches workers, with or without Ray."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias

# Called on the event loop, once per worker, with its id and how it ended: "was killed by SIGSEGV".
OnExit: TypeAlias = Callable[[str, str], None]


class Launcher(Protocol):
    """Workers outlive the launcher, so that a restarted control can adopt them. No method blocks the event loop."""

    async def connect(self, on_exit: OnExit) -> None:
        """Wait until workers can be started."""

    def start(self, worker_id: str, spec_json: str) -> None:
        """Run `trimaran.worker.main.run(spec_json)` on the main thread of a new process.

        What it prints reaches the server's log. A failure to start is reported as an exit.
        """

    def adopt(self, worker_ids: Iterable[str]) -> None:
        """Watch workers that an earlier launcher started. One that is gone is reported as an exit."""

    def kill(self, worker_id: str) -> None:
        """The last resort, for a worker that did not stop when asked. Its exit is still reported."""
