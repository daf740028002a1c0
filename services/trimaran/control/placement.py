"""From a config's instance groups to the instances that should run."""

from copy import deepcopy

from trimaran.control.config.defaults import settle_instance_groups
from trimaran.control.config.review import Review
from trimaran.control.repository import ModelSource, ReadOptions
from trimaran.control.state import Place, Slot
from trimaran.wire.proto.model_config_pb2 import ModelInstanceGroup


def plan_slots(source: ModelSource, options: ReadOptions, cpus: int) -> list[Slot]:
    """A model's instances share the CPUs equally, unless its trimaran.yaml gives each a number of threads."""
    config = deepcopy(source.config)
    review = Review(config, source.config_place, source.folder, is_complete=False)
    settle_instance_groups(review, options.gpu_ids, options.gpu_models_on_cpu)
    places = [
        Place(f"{group.name}_{number}", index, ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_"), device)
        for index, group in enumerate(config.instance_group)
        for number in range(group.count)
        for device in group.gpus or [0]
    ]
    return [Slot(place, source.settings.threads or max(1, cpus // len(places))) for place in places]
