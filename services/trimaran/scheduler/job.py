"""A request while the scheduler holds it."""

from collections.abc import Hashable, Iterator
from typing import Any, Protocol

from msgspec import Struct

from trimaran.model.errors import Failure
from trimaran.model.request import Request, Response, failed
from trimaran.scheduler.tracing import Recorder


class Caller(Protocol):
    """Whoever submitted a job: a gateway, a model or an ensemble."""

    def deliver(self, job: "Job", response: Response) -> None:
        """The response is the caller's to change. The final one comes exactly once, and may come during submission."""


class Owner(Protocol):
    """The revision that accepted a job."""

    def cancel(self, job: "Job") -> None: ...

    def credit(self, job: "Job", size_bytes: int) -> None: ...


class Job(Struct, eq=False, gc=False):
    request: Request
    caller: Caller
    caller_call: int  # the caller's number for it; `request.call` is the scheduler's
    arrived_ns: int
    came_alone: bool = False  # no other job is about to join it
    parent: "Job | None" = None  # the ensemble request or model call that it serves
    children: "set[Job] | None" = None
    owner: Owner | None = None  # None before it is accepted and after it ends
    worker_id: str = ""  # set while a worker has it
    started_ns: int = 0
    responses: int = 0  # how many it has streamed
    responded_ns: int = 0  # when it last streamed one
    cancelled: Failure | None = None  # how a cancelled job ends
    is_probe: bool = False  # a health check's, or made for one: it is not cached or counted
    ancestry: tuple[tuple[str, int], ...] = ()  # the running requests that it serves elsewhere, as (worker, call)
    has_lost_worker: bool = False  # one died while running it, so this is its last try
    recorder: Recorder | None = None  # set while it is traced

    # The batcher's own notes.
    batch_key: Hashable = None
    place: Any = None
    deadline_ns: int = 0
    slot: int = 0

    def cancel(self, failure: Failure) -> None:
        """Drop the job if it is queued, and tell whatever works on it otherwise. It still gets a final response."""
        if self.cancelled is None:
            self.cancelled = failure
            children = list(self.children or ())
            if self.owner is not None:
                self.owner.cancel(self)
            for child in children:
                child.cancel(failure)

    def refuse(self, failure: Failure) -> None:
        """End a job that no revision has accepted."""
        self.leave_parent()
        self.caller.deliver(self, failed(0, failure))

    def credit(self, size_bytes: int) -> None:
        if self.owner is not None:
            self.owner.credit(self, size_bytes)

    def adopt(self, child: "Job") -> None:
        child.parent = self
        child.cancelled = self.cancelled
        child.is_probe = self.is_probe
        child.request.tenant = self.request.tenant
        if self.children is None:
            self.children = set()
        self.children.add(child)
        if self.request.trace is not None:
            child.request.trace = self.request.trace
            if self.recorder is not None:
                self.recorder.adopt(child)

    def ancestors(self) -> Iterator["Job"]:
        ancestor = self.parent
        while ancestor is not None:
            yield ancestor
            ancestor = ancestor.parent

    def leave_parent(self) -> None:
        if self.parent is not None and self.parent.children:
            self.parent.children.discard(self)
