"""Keeps the measured memory of all instances within --model-memory-budget."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from statistics import median_high
from typing import NamedTuple

from trimaran.control.activity import RecentActivity
from trimaran.control.placement.gpu_memory import mebibytes
from trimaran.control.revision import DRAINING
from trimaran.control.state import State
from trimaran.model.errors import ServingError, unavailable

logger = logging.getLogger(__name__)

_POLL_S = 0.02
# Longer than the time between two reports, so that a model in steady use is never idle.
IDLE_S = 1.5


class ModelMemory(NamedTuple):
    model: str
    staying_bytes: int
    leaving_bytes: int  # of instances that are stopping
    idle_s: float
    is_pinned: bool


def choose_evictions(usages: Iterable[ModelMemory], limit_bytes: int) -> list[str]:
    """The least recently used idle models, until the others fit in `limit_bytes` or none is left."""
    usages = sorted(usages, key=lambda each: -each.idle_s)
    excess_bytes = sum(each.staying_bytes for each in usages) - limit_bytes
    chosen = []
    for usage in usages:
        if excess_bytes > 0 and usage.staying_bytes and usage.idle_s >= IDLE_S and not usage.is_pinned:
            chosen.append(usage.model)
            excess_bytes -= usage.staying_bytes
    return chosen


class MemoryBudget:
    def __init__(
        self,
        size_bytes: int,
        state: State,
        activity: RecentActivity,
        idle_s: Callable[[str], float],
        evict: Callable[[str], None],
    ) -> None:
        self._size_bytes = size_bytes
        self._state = state
        self._activity = activity
        self._idle_s = idle_s
        self._evict = evict
        self._instance_bytes: dict[str, int] = {}  # by model, as last measured
        self._min_bytes: dict[str, int] = {}  # and the least ever measured
        self._reserved: dict[str, int] = {}  # by model, how many instances it is growing to
        self._queue: list[str] = []  # first come, first served, or small models would starve a large one
        self._was_exceeded = False

    def enforce(self) -> None:
        """Evicts if the budget is exceeded: models grow as they run, and not every load calls `reserve`."""
        usages = self._usages()
        if not self._instance_bytes:
            return
        for model in choose_evictions(usages, self._size_bytes):
            self._evict(model)
        pinned_bytes = sum(each.staying_bytes for each in usages if each.is_pinned)
        if pinned_bytes > self._size_bytes and not self._was_exceeded:
            logger.warning("pinned models hold %s, more than --model-memory-budget", mebibytes(pinned_bytes))
        self._was_exceeded = pinned_bytes > self._size_bytes

    @asynccontextmanager
    async def reserve(
        self, model: str, instances: int, timeout_s: float, is_awaited: Callable[[], bool] = lambda: False
    ) -> AsyncIterator[None]:
        """For this many instances in all. It evicts, and waits until the memory is free. Raises ServingError.

        A model `is_awaited` when another has called it. That one keeps its memory until it has its answer, so this
        one does not wait.
        """
        self._queue.append(model)
        try:
            async with asyncio.timeout(timeout_s):
                while not (is_awaited() or (self._queue[0] == model and self._evict_for(model, instances))):
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise self._exceeded(model, f"the models that fill it stayed in use for {timeout_s:g} s") from None
        finally:
            self._queue.remove(model)
        self._reserved[model] = instances
        try:
            yield
        finally:
            del self._reserved[model]

    def _evict_for(self, model: str, instances: int) -> bool:
        """Returns whether the memory is free already."""
        usages = self._usages()
        others = [each for each in usages if each.model != model]
        if any(each.is_pinned and each.model not in self._instance_bytes for each in others):
            return False  # a guess is no reason to refuse
        pinned_bytes = sum(each.staying_bytes for each in others if each.is_pinned)
        max_bytes = self._size_bytes - pinned_bytes
        min_bytes = instances * self._min_bytes.get(model, 0)
        if min_bytes >= max_bytes:
            need = f"it needs {mebibytes(min_bytes)}, and " if min_bytes else ""
            raise self._exceeded(model, f"{need}pinned models hold {mebibytes(pinned_bytes)}")
        needed_bytes = min(instances * self._estimate(model), max_bytes)
        if self._instance_bytes:  # until then every size is a guess, which is no reason to evict
            for evicted in choose_evictions(others, self._size_bytes - needed_bytes):
                self._evict(evicted)
        held_bytes = sum(each.staying_bytes for each in others) + sum(each.leaving_bytes for each in usages)
        return held_bytes + needed_bytes <= self._size_bytes

    def _usages(self) -> list[ModelMemory]:
        state, measured = self._state, self._activity.worker_bytes
        workers = {}  # by model: those that stay, and those that are stopping
        for model in {*state.models(), *self._reserved}:
            staying, stopping = workers[model] = list[str](), list[str]()
            for revision in state.of(model):
                for each in revision.all_instances:
                    (stopping if each.retiring or revision.phase == DRAINING else staying).append(each.worker_id)
            # A worker that is stopping may have been measured with half its memory freed.
            if sizes := [measured[worker] for worker in staying if worker in measured]:
                self._instance_bytes[model] = sum(sizes) // len(sizes)
                self._min_bytes[model] = min(*sizes, self._min_bytes.get(model, sizes[0]))
        usages = []
        for model, (staying, stopping) in workers.items():
            if staying or stopping or model in self._reserved:
                estimate, unstarted = self._estimate(model), max(0, self._reserved.get(model, 0) - len(staying))
                staying_bytes = sum(measured.get(worker, estimate) for worker in staying) + unstarted * estimate
                leaving_bytes = sum(measured.get(worker, estimate) for worker in stopping)
                idle_s = 0 if model in self._reserved else self._idle_s(model)
                usages.append(ModelMemory(model, staying_bytes, leaving_bytes, idle_s, self._is_pinned(model)))
        return usages

    def _estimate(self, model: str) -> int:
        """Of one instance. A model that has never run gets the median, and the very first the whole budget."""
        return self._instance_bytes.get(model) or median_high(self._instance_bytes.values() or [self._size_bytes])

    def _is_pinned(self, model: str) -> bool:
        all_settings = (revision.settings for revision in self._state.serving(model).values())
        return any(each.pinned or (each.scaling and each.scaling.min_instances) for each in all_settings)

    def _exceeded(self, model: str, why: str) -> ServingError:
        return unavailable(
            f"there is no room for model '{model}' in --model-memory-budget of {mebibytes(self._size_bytes)}: {why}; "
            "raise the budget, or unload a model"
        )
