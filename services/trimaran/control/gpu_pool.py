"""Admits new instances to the GPUs by their free memory, and says what each worker sees of them."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from time import monotonic

from trimaran.cluster.launcher import Launcher
from trimaran.cluster.nodes import LOCAL_NODE_ID, NVML_TIMEOUT_S
from trimaran.control.fleet import Fleet
from trimaran.control.placement import Plan
from trimaran.control.rooms import Room
from trimaran.control.state import DRAINING, Needs, Place, Revision, Site, State
from trimaran.model.errors import ServingError, unavailable
from trimaran.model.options import CUDA_POOL_BYTES, GpuAccess, GpuOptions

logger = logging.getLogger(__name__)

# How long a load waits for others to load or stop, before it goes by the memory that is free.
_ROOM_PATIENCE_S = 120
_ROOM_POLL_S = 0.2


class GpuPool:
    def __init__(self, launcher: Launcher, options: GpuOptions, state: State, fleet: Fleet) -> None:
        self._launcher = launcher
        self._options = options
        self._state = state
        self._fleet = fleet
        self._promises: dict[object, Counter[Site]] = {}  # for each load in progress, bytes by GPU

    def access(self, backend: str, place: Place) -> GpuAccess:
        """A Python model sees every GPU, as under Triton: its code may name one, or use several."""
        gpu = self._fleet.nodes[place.node].gpus.get(place.device_id) if place.kind == "GPU" else None
        # CUDA shows a process only one MIG slice.
        only_uuid = gpu.uuid if gpu and (backend != "python" or gpu.is_slice) else ""
        return GpuAccess(
            only_uuid=only_uuid,
            device_id=0 if only_uuid else place.device_id,
            pinned_pool_bytes=self._options.pinned_pool_bytes,
            cuda_pool_bytes=self._options.cuda_pool_bytes.get(place.device_id, CUDA_POOL_BYTES),
        )

    @asynccontextmanager
    async def admit(
        self, model: str, wanted: Mapping[Revision, Needs], is_awaited: Callable[[], bool]
    ) -> AsyncIterator[dict[Revision, Plan]]:
        """Gives a plan for each revision, and promises its memory until the block ends. Raises ServingError.

        A model `is_awaited` when one that is loading has called it, so that it must not wait for that load.
        """
        plans, rooms = await self._wait_for_room(model, wanted, is_awaited)
        promise = self._promises[key := object()] = Counter[Site]()
        for plan in plans.values():
            promise.update(plan.gpu_bytes)
        try:
            yield plans
        except ServingError as error:
            numbers = "; ".join(str(rooms[site]) for site in promise if site in rooms)
            if numbers and any(words in error.message.lower() for words in ("out of memory", "alloc")):
                raise ServingError(error.code, f"{error.message}\nBefore this load: {numbers}") from None
            raise
        finally:
            del self._promises[key]

    async def check_load_limits(self, sites: Iterable[Site]) -> None:
        """Once a model has loaded, and its real size shows."""
        for room in (await self._rooms({site for site in sites if site.gpu_id in self._options.load_limits})).values():
            room.check_load_limit()

    async def _wait_for_room(
        self, model: str, wanted: Mapping[Revision, Needs], is_awaited: Callable[[], bool]
    ) -> tuple[dict[Revision, Plan], dict[Site, Room]]:
        plans = self._plan(wanted, {})
        if not any(plan.gpu_bytes for plan in plans.values()):
            return plans, {}
        deadline_s, has_waited, may_be_stale = monotonic() + _ROOM_PATIENCE_S, False, True
        while True:
            sites = self._gpus_for(wanted.values())
            # What ends while NVML is being asked may or may not show in its answer.
            promises = dict(self._promises)
            rooms = await self._rooms(sites)
            promised = sum((promises | self._promises).values(), Counter[Site]())
            if is_awaited() or monotonic() > deadline_s:
                return self._plan(wanted, rooms), rooms
            rooms = _promise(rooms, promised)
            try:
                return self._plan(wanted, rooms), rooms
            except ServingError:
                may_change = not sites.isdisjoint(promised) or self._is_freeing(sites)
                if not may_change and not may_be_stale:
                    raise
            if may_be_stale := may_change:
                if not has_waited:
                    logger.info(
                        "'%s' waits for GPU memory while other instances load or stop", model, extra={"model": model}
                    )
                has_waited = True
                await asyncio.sleep(_ROOM_POLL_S)

    def _plan(self, wanted: Mapping[Revision, Needs], rooms: dict[Site, Room]) -> dict[Revision, Plan]:
        plans = {}
        for revision, needs in wanted.items():
            plans[revision] = Plan(needs, revision.instances, self._fleet, rooms)
            rooms = _promise(rooms, plans[revision].gpu_bytes)
        return plans

    def _gpus_for(self, all_needs: Iterable[Needs]) -> set[Site]:
        groups = {(needs.pool, group) for needs in all_needs for group in needs.groups if group.kind == "GPU"}
        return {site for pool, group in groups for site in self._fleet.sites(pool, group)}

    def _is_freeing(self, sites: set[Site]) -> bool:
        """Whether one of these GPUs has an instance on its way out."""
        return bool(self._state.dismissed) or any(
            slot.worker_id and slot.place.site in sites and (slot.retiring or revision.phase == DRAINING)
            for revision, slot in self._state.slots()
        )

    async def _rooms(self, sites: set[Site]) -> dict[Site, Room]:
        nodes = [self._fleet.nodes[each] for each in {site.node for site in sites} if each in self._fleet.nodes]
        readings = await asyncio.gather(
            *(self._launcher.gpu_memories(node.id) for node in nodes), return_exceptions=True
        )
        rooms = {}
        for node, memories in zip(nodes, readings, strict=True):
            where = "" if node.id == LOCAL_NODE_ID else f" on {node.name}"
            if isinstance(memories, TimeoutError):
                raise unavailable(f"NVML{where} did not answer in {NVML_TIMEOUT_S} s; check the GPUs with nvidia-smi")
            if isinstance(memories, BaseException):
                raise memories
            for gpu_id, memory in memories.items():
                if (site := Site(node.id, gpu_id)) in sites:
                    name, limit = node.gpus[gpu_id].name + where, self._options.load_limits.get(gpu_id, 1)
                    rooms[site] = Room(gpu_id, name, memory.total_bytes, memory.free_bytes, load_limit=limit)
        return rooms


def _promise(rooms: Mapping[Site, Room], promised: Counter[Site]) -> dict[Site, Room]:
    return {site: room._replace(promised_bytes=room.promised_bytes + promised[site]) for site, room in rooms.items()}
