"""Keeps the measured memory of all instances within --model-memory-budget."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from statistics import median_high

from trimaran.control.activity import RecentActivity
from trimaran.control.revision import DRAINING
from trimaran.control.scaling.eviction import ModelMemory, choose_evictions
from trimaran.control.state import State
from trimaran.model.errors import ServingError, unavailable

logger = logging.getLogger(__name__)

_LOOK_AGAIN_S = 0.02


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
        self._least_bytes: dict[str, int] = {}  # and the least that it was ever seen to do with
        self._reserved: dict[str, int] = {}  # by model, how many instances it is growing to
        self._queue: list[str] = []  # first come, first served, or small models would starve a large one
        self._was_exceeded = False

    def enforce(self) -> None:
        """Models grow as they run, and loads that no request asked for take no turn."""
        usages = self._usages()
        if not self._instance_bytes:
            return
        for model in choose_evictions(usages, self._size_bytes):
            self._evict(model)
        pinned_bytes = sum(each.staying_bytes for each in usages if each.is_pinned)
        if pinned_bytes > self._size_bytes and not self._was_exceeded:
            logger.warning("pinned models hold %s, more than --model-memory-budget", _mib(pinned_bytes))
        self._was_exceeded = pinned_bytes > self._size_bytes

    @asynccontextmanager
    async def reserve(
        self, model: str, instances: int, timeout_s: float, is_awaited: Callable[[], bool] = lambda: False
    ) -> AsyncIterator[None]:
        """For this many in all. It evicts, and waits until the memory is free. Raises ServingError.

        A model `is_awaited` when another has called it. That one keeps its memory until it has its answer, so this
        one does not wait.
        """
        self._queue.append(model)
        try:
            async with asyncio.timeout(timeout_s):
                while not (is_awaited() or (self._queue[0] == model and self._evict_for(model, instances))):
                    await asyncio.sleep(_LOOK_AGAIN_S)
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
        """Whether there is room now."""
        usages = self._usages()
        others = [each for each in usages if each.model != model]
        if any(each.is_pinned and each.model not in self._instance_bytes for each in others):
            return False  # a guess is no reason to refuse
        pinned_bytes = sum(each.staying_bytes for each in others if each.is_pinned)
        most_bytes = self._size_bytes - pinned_bytes
        least_bytes = instances * self._least_bytes.get(model, 0)
        if least_bytes >= most_bytes:
            need = f"it needs {_mib(least_bytes)}, and " if least_bytes else ""
            raise self._exceeded(model, f"{need}pinned models hold {_mib(pinned_bytes)}")
        needed_bytes = min(instances * self._estimate(model), most_bytes)
        if self._instance_bytes:  # until then every size is a guess, which is no reason to evict
            for evicted in choose_evictions(others, self._size_bytes - needed_bytes):
                self._evict(evicted)
        held_bytes = sum(each.staying_bytes for each in others) + sum(each.leaving_bytes for each in usages)
        return held_bytes + needed_bytes <= self._size_bytes

    def _usages(self) -> list[ModelMemory]:
        state, measured = self._state, self._activity.worker_bytes
        all_instances = {
            model: [
                (instance, instance.retiring or each.phase == DRAINING)
                for each in state.of(model)
                for instance in each.all_instances
            ]
            for model in {*state.models(), *self._reserved}
        }
        for model, its in all_instances.items():
            # A worker that is stopping may have been measured with half its memory freed.
            workers = [instance.worker_id for instance, is_leaving in its if not is_leaving]
            if sizes := [measured[worker] for worker in workers if worker in measured]:
                self._instance_bytes[model] = sum(sizes) // len(sizes)
                self._least_bytes[model] = min(*sizes, self._least_bytes.get(model, sizes[0]))
        usages = []
        for model, its in all_instances.items():
            if its or model in self._reserved:
                estimate = self._estimate(model)
                staying = [measured.get(instance.worker_id, estimate) for instance, is_leaving in its if not is_leaving]
                staying += [estimate] * (self._reserved.get(model, 0) - len(staying))
                leaving = [measured.get(instance.worker_id, estimate) for instance, is_leaving in its if is_leaving]
                idle_s = 0 if model in self._reserved else self._idle_s(model)
                usages.append(ModelMemory(model, sum(staying), sum(leaving), idle_s, self._is_pinned(model)))
        return usages

    def _estimate(self, model: str) -> int:
        """Of one instance. A model that has never run is taken for a typical one, and the very first for a huge one."""
        return self._instance_bytes.get(model) or median_high(self._instance_bytes.values() or [self._size_bytes])

    def _is_pinned(self, model: str) -> bool:
        all_settings = (revision.settings for revision in self._state.serving(model).values())
        return any(each.pinned or (each.scaling and each.scaling.min_instances) for each in all_settings)

    def _exceeded(self, model: str, why: str) -> ServingError:
        return unavailable(
            f"there is no room for model '{model}' in --model-memory-budget of {_mib(self._size_bytes)}: {why}; "
            "raise the budget, or unload a model"
        )


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.0f} MiB"
