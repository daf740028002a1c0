"""From a config's instance groups to the instances that should run, and the GPU that each goes on. It does no I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

from trimaran.control.config.defaults import settle_instance_groups
from trimaran.control.config.review import Review
from trimaran.control.repository import ModelSource, ReadOptions
from trimaran.control.state import Place
from trimaran.model.errors import ServingError, invalid
from trimaran.wire.proto.model_config_pb2 import ModelInstanceGroup


class Wanted(NamedTuple):
    """A place whose device may be still to choose."""

    name: str
    group: int
    kind: str
    device_ids: tuple[int, ...]

    def on(self, device_id: int) -> Place:
        return Place(self.name, self.group, self.kind, device_id)


class Demand(NamedTuple):
    """One new instance, which may go on any of these GPUs."""

    gpu_ids: tuple[int, ...]
    size_bytes: int


class Room(NamedTuple):
    """One GPU's memory."""

    name: str
    total_bytes: int
    free_bytes: int
    promised_bytes: int = 0  # to loads in progress, which may not have taken it yet
    load_limit: float = 1

    @property
    def available_bytes(self) -> int:
        """Negative if the GPU is over its limit."""
        return self.free_bytes - self.promised_bytes - round(self.total_bytes * (1 - self.load_limit))


def wanted_instances(source: ModelSource, options: ReadOptions) -> list[Wanted]:
    """A GPU group has its `count` on each of its GPUs, unless trimaran.yaml gives a total to spread over them."""
    config = deepcopy(source.config)
    review = Review(config, source.config_place, source.folder, is_complete=False)
    settle_instance_groups(review, options.gpu_ids, options.gpu_models_on_cpu)
    wanted = []
    for index, group in enumerate(config.instance_group):
        kind = ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_")
        count = group.count
        choices: list[tuple[int, ...]] = [(device_id,) for device_id in group.gpus or [0]]
        if group.gpus and source.settings.gpu.instances:
            count, choices = source.settings.gpu.instances, [tuple(group.gpus)]
        wanted += [Wanted(f"{group.name}_{number}", index, kind, ids) for number in range(count) for ids in choices]
    return wanted


def choose_gpus(demands: Sequence[Demand], rooms: Mapping[int, Room]) -> list[int]:
    """A GPU for every demand, or ServingError. A GPU that is not in `rooms` reports no memory, and takes anything.

    Of the GPUs with room, an instance goes where the fewest of the others are, and then where the most is free.
    """
    counts: Counter[int] = Counter()
    taken_bytes: Counter[int] = Counter()

    def left_bytes(gpu_id: int) -> float:
        return rooms[gpu_id].available_bytes - taken_bytes[gpu_id] if gpu_id in rooms else float("inf")

    chosen = []
    for demand in demands:
        fitting = [gpu_id for gpu_id in demand.gpu_ids if demand.size_bytes <= left_bytes(gpu_id)]
        if not fitting:
            raise _refusal([each for each in demands if each.gpu_ids == demand.gpu_ids], rooms)
        chosen.append(best := min(fitting, key=lambda gpu_id: (counts[gpu_id], -left_bytes(gpu_id))))
        counts[best] += 1
        taken_bytes[best] += demand.size_bytes
    return chosen


def check_load_limit(gpu_id: int, room: Room) -> None:
    if room.available_bytes < 0:
        raise invalid(
            f"memory limit set for GPU {gpu_id} has exceeded, model loading is rejected: {describe_room(gpu_id, room)}",
        )


def describe_room(gpu_id: int, room: Room) -> str:
    text = f"GPU {gpu_id} ({room.name}) has {mebibytes(room.free_bytes)} free of {mebibytes(room.total_bytes)}"
    if room.promised_bytes:
        text += f", with {mebibytes(room.promised_bytes)} promised to loads in progress"
    if room.load_limit < 1:
        text += f", and --model-load-gpu-limit lets loads fill {mebibytes(round(room.total_bytes * room.load_limit))}"
    return text


def mebibytes(size_bytes: int) -> str:
    return f"{round(size_bytes / 2**20):,} MiB"


def _refusal(demands: Sequence[Demand], rooms: Mapping[int, Room]) -> ServingError:
    """The demands share their choice of GPUs."""
    gpu_ids, size_bytes = demands[0].gpu_ids, sum(demand.size_bytes for demand in demands)
    subject = "its new instance needs" if len(demands) == 1 else f"its {len(demands)} new instances need"
    limited = [gpu_id for gpu_id in gpu_ids if rooms[gpu_id].load_limit < 1]
    cause = f"memory limit set for GPU {limited[0]} has exceeded" if limited else "not enough GPU memory"
    return invalid(
        f"{cause}: {subject} at least {mebibytes(size_bytes)}, but "
        f"{'; '.join(describe_room(gpu_id, rooms[gpu_id]) for gpu_id in gpu_ids)}; "
        "unload a model, ask for fewer instances, or correct the estimate with gpu.memory_bytes in trimaran.yaml",
    )
