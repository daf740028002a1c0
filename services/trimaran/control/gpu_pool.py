"""Admits loads to the GPUs by their free memory, and says what each worker sees of them."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic

from trimaran.cluster.gpus import GpuProbe
from trimaran.control.placement import Demand, Room, check_load_limit, choose_gpus, describe_room
from trimaran.control.repository import ModelSource
from trimaran.control.state import DRAINING, Place, State
from trimaran.model.errors import ServingError, unavailable
from trimaran.model.options import CUDA_POOL_BYTES, GpuAccess, GpuOptions

logger = logging.getLogger(__name__)

# Less than a CUDA context takes on a datacentre GPU, so that an estimate errs towards letting a load try.
CONTEXT_BYTES = 100 * 2**20

_NVML_PATIENCE_S = 30
# How long a load waits for others to load or stop, before it goes by the memory that is free.
_ROOM_PATIENCE_S = 120
_ROOM_POLL_S = 0.2


class GpuPool:
    def __init__(self, probe: GpuProbe, options: GpuOptions, state: State) -> None:
        self._probe = probe
        self._options = options
        self._state = state
        self._promises: dict[object, Counter[int]] = {}  # for each load in progress, bytes by GPU

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(self._probe.inventory.gpus)

    async def discover(self) -> None:
        await self._probe.discover(self._options.min_compute_capability)
        inventory = self._probe.inventory
        for warning in inventory.warnings:
            logger.warning("%s", warning)
        for gpu_id, gpu in inventory.gpus.items():
            logger.info("GPU %d is %s, %s", gpu_id, gpu.name, gpu.uuid)
        for flag, by_gpu in (
            ("--cuda-memory-pool-byte-size", self._options.cuda_pool_bytes),
            ("--model-load-gpu-limit", self._options.load_limits),
        ):
            for gpu_id in sorted(by_gpu.keys() - inventory.gpus.keys()):
                logger.warning("%s: there is no GPU %d; the GPUs here are %s", flag, gpu_id, list(self.ids))

    def access(self, backend: str, place: Place) -> GpuAccess:
        """A Python model sees every GPU, as under Triton: its code may name one, or use several."""
        gpu = self._probe.inventory.gpus.get(place.device_id) if place.kind == "GPU" else None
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
        self, model: str, demands: Sequence[Demand], is_awaited: Callable[[], bool]
    ) -> AsyncIterator[list[int]]:
        """Gives a GPU for each demand, and promises its memory until the block ends. Raises ServingError.

        A model `is_awaited` when one that is loading has called it, so that it must not wait for that load.
        """
        chosen, rooms = await self._wait_for_room(model, demands, is_awaited) if demands else ([], {})
        promise = self._promises[key := object()] = Counter[int]()
        for gpu_id, demand in zip(chosen, demands, strict=True):
            promise[gpu_id] += demand.size_bytes
        try:
            yield chosen
        except ServingError as error:
            numbers = "; ".join(describe_room(gpu_id, rooms[gpu_id]) for gpu_id in promise if gpu_id in rooms)
            if numbers and any(words in error.message.lower() for words in ("out of memory", "alloc")):
                raise ServingError(error.code, f"{error.message}\nBefore this load: {numbers}") from None
            raise
        finally:
            del self._promises[key]

    async def check_load_limits(self, gpu_ids: Iterable[int]) -> None:
        """Once a model has loaded, and its real size shows."""
        if limited := self._options.load_limits.keys() & gpu_ids:
            for gpu_id, room in (await self._rooms()).items():
                if gpu_id in limited:
                    check_load_limit(gpu_id, room)

    async def _wait_for_room(
        self, model: str, demands: Sequence[Demand], is_awaited: Callable[[], bool]
    ) -> tuple[list[int], dict[int, Room]]:
        gpu_ids = {gpu_id for demand in demands for gpu_id in demand.gpu_ids}
        deadline_s, has_waited = monotonic() + _ROOM_PATIENCE_S, False
        while True:
            # What ends while NVML is being asked may or may not show in its answer.
            promises, freeing = dict(self._promises), self._freeing()
            rooms = await self._rooms()
            promised = sum((promises | self._promises).values(), Counter[int]())
            if is_awaited() or monotonic() > deadline_s:
                return choose_gpus(demands, rooms), rooms
            rooms = {gpu_id: room._replace(promised_bytes=promised[gpu_id]) for gpu_id, room in rooms.items()}
            try:
                return choose_gpus(demands, rooms), rooms
            except ServingError:
                if gpu_ids.isdisjoint({*promised, *freeing, *self._freeing()}):
                    raise
            if not has_waited:
                logger.info("'%s' waits for GPU memory while other instances load or stop", model)
            has_waited = True
            await asyncio.sleep(_ROOM_POLL_S)

    def _freeing(self) -> set[int]:
        """The GPUs that have an instance on its way out."""
        if self._state.dismissed:
            return set(self.ids)
        return {
            slot.place.device_id
            for revision, slot in self._state.slots()
            if slot.place.kind == "GPU" and slot.worker_id and (slot.retiring or revision.phase == DRAINING)
        }

    async def _rooms(self) -> dict[int, Room]:
        try:
            memories = await self._probe.memories(_NVML_PATIENCE_S)
        except TimeoutError:
            raise unavailable(f"NVML did not answer in {_NVML_PATIENCE_S} s; check the GPUs with nvidia-smi") from None
        gpus, limits = self._probe.inventory.gpus, self._options.load_limits
        return {
            gpu_id: Room(gpus[gpu_id].name, memory.total_bytes, memory.free_bytes, load_limit=limits.get(gpu_id, 1))
            for gpu_id, memory in memories.items()
        }


def instance_bytes(source: ModelSource, version: int) -> int:
    """The least GPU memory that an instance is expected to take: a CUDA context and the model's weights."""
    if source.settings.gpu.memory_bytes:
        return source.settings.gpu.memory_bytes
    if source.config.backend == "python":
        return 0  # it may never touch the GPU
    names = {source.config.default_model_filename, *source.config.cc_model_filenames.values()}
    candidates = [path for path in (source.folder.path / str(version)).iterdir() if path.name in names]
    weight_bytes = min(map(_size_bytes, candidates), default=0)
    return CONTEXT_BYTES + weight_bytes // (2 if source.settings.precision in ("fp16", "bf16") else 1)


def _size_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in (model, *model.rglob("*")) if file.is_file())
