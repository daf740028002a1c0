"""How control learns of nodes, and starts and watches workers on them, with or without Ray."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeAlias

from trimaran.cluster.nodes import Node
from trimaran.host.nvml import Memory

# Called on the event loop, once per worker, with its id and how it ended: "was killed by SIGSEGV".
OnExit: TypeAlias = Callable[[str, str], None]


class Launcher(Protocol):
    """Workers outlive the launcher, so that a restarted control can adopt them. No method blocks the event loop."""

    @property
    def nodes(self) -> Mapping[str, Node]:
        """By id. Complete once `connect` has returned, and in a cluster possibly empty."""

    async def connect(self, on_exit: OnExit, on_nodes_changed: Callable[[], None]) -> None:
        """Wait until workers can be started.

        `on_nodes_changed` is called when a node joins, begins to drain or is gone. A node leaves `nodes` before its
        workers are reported as exits.
        """

    def start(self, worker_id: str, spec_json: str, node_id: str) -> None:
        """Run `trimaran.worker.main.run(spec_json)` on the main thread of a new process on that node.

        The spec names control's paths, and a node elsewhere replaces them with its own. What the worker prints reaches
        the node's log. A failure to start is reported as an exit.
        """

    def adopt(self, worker_ids: Iterable[str]) -> None:
        """Watch workers that an earlier launcher started. One that is gone is reported as an exit."""

    def kill(self, worker_id: str) -> None:
        """The last resort, for a worker that did not stop when asked. Its exit is still reported."""

    async def gpu_memories(self, node_id: str) -> dict[int, Memory]:
        """Read afresh, by GPU id. Empty for a node that is gone. Raises TimeoutError if NVML does not answer."""
