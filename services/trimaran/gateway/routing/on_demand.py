"""Under --load-on-demand, holds the requests for a model that is not served while control loads it."""

from collections.abc import Callable

from trimaran.gateway.routing.models import Models
from trimaran.model.errors import Failure, ServingError, unavailable
from trimaran.wire.control.client import ControlClient
from trimaran.wire.control.wake import wake
from trimaran.wire.tasks import spawn

# Of all models together.
MAX_REQUESTS = 10_000
MAX_BYTES = 1024**3


class PendingRequest:
    """A request that waits. Implements the HTTP connection's `Exchange`."""

    def __init__(self, on_demand: "OnDemand", model: str, size_bytes: int, resume: Callable[[], None]) -> None:
        self.model = model
        self.size_bytes = size_bytes
        self.resume = resume
        self._on_demand = on_demand

    def abandon(self) -> None:
        self._on_demand.drop(self)

    def drained(self) -> None:
        pass


class OnDemand:
    def __init__(self, models: Models, control: ControlClient) -> None:
        self._models = models
        self._control = control
        self._held: dict[str, dict[PendingRequest, None]] = {}  # by model, in the order of their arrival
        self._loading: set[str] = set()
        self._requests = 0
        self._size_bytes = 0

    def must_wait(self, model: str) -> bool:
        return not self._models.serves(model) and model not in self._models.refusals

    def hold(self, model: str, size_bytes: int, resume: Callable[[], None]) -> PendingRequest | None:
        """Calls `resume` once, when looking the model up will find it or raise why not. None if it has done so now."""
        if max(self._requests, len(self._loading)) >= MAX_REQUESTS or (
            self._requests and self._size_bytes + size_bytes > MAX_BYTES
        ):
            full = unavailable("Exceeds maximum queue size: too many requests wait for models to load; retry later")
            self._resume(model, [resume], full.failure)
            return None
        held = PendingRequest(self, model, size_bytes, resume)
        self._held.setdefault(model, {})[held] = None
        self._requests += 1
        self._size_bytes += size_bytes
        if model not in self._loading:
            self._loading.add(model)
            spawn(self._load(model))
        return held

    def drop(self, held: PendingRequest) -> None:
        others = self._held.get(held.model, {})
        if held in others:
            del others[held]
            self._requests -= 1
            self._size_bytes -= held.size_bytes
            if not others:
                del self._held[held.model]

    async def load(self, model: str) -> None:
        """For a management call that needs the model. Raises ServingError."""
        if self.must_wait(model):
            await wake(self._control, model)

    def catalog_applied(self) -> None:
        """At once, so that no later request of a sequence overtakes one that was held."""
        for model in [model for model in self._held if self._models.serves(model)]:
            self._release(model, None)

    async def _load(self, model: str) -> None:
        failure = unavailable(f"model '{model}' was unloaded before the request could run").failure
        try:
            await wake(self._control, model)
        except ServingError as error:
            failure = error.failure
        finally:
            self._loading.discard(model)
            self._release(model, failure)

    def _release(self, model: str, failure: Failure | None) -> None:
        waiting = list(self._held.get(model, ()))
        for held in waiting:
            self.drop(held)
        self._resume(model, [held.resume for held in waiting], failure)

    def _resume(self, model: str, resumes: list[Callable[[], None]], failure: Failure | None) -> None:
        if failure:
            self._models.refusals[model] = failure
        try:
            for resume in resumes:
                resume()
        finally:
            self._models.refusals.pop(model, None)
