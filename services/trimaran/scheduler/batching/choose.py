"""Which batcher a model's config asks for."""

from collections.abc import Hashable

from trimaran.model.request import Request
from trimaran.model.settings import ModelSettings
from trimaran.scheduler.batching.dynamic import BatchKey, DynamicBatcher, QueueBatcher
from trimaran.scheduler.batching.interface import Batcher
from trimaran.scheduler.batching.queue import RequestQueue
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def choose_batcher(config: ModelConfig, settings: ModelSettings) -> Batcher:
    queue = RequestQueue(config.dynamic_batching, settings.queue)
    if config.HasField("dynamic_batching") and config.max_batch_size:
        return DynamicBatcher(queue, batch_key_for(config), config.max_batch_size, config.dynamic_batching)
    return QueueBatcher(queue)


def batch_key_for(config: ModelConfig) -> BatchKey:
    """Requests batch when they have the same inputs, with equal shapes (unless ragged) and equal shape tensors."""
    ragged = {spec.name for spec in config.input if spec.allow_ragged_batch}
    shape_tensors = {spec.name for spec in config.input if spec.is_shape_tensor}
    if not any(
        spec.optional or spec.is_shape_tensor or (-1 in spec.dims and spec.name not in ragged) for spec in config.input
    ):
        return None

    def batch_key(request: Request) -> Hashable:
        return frozenset(
            [
                (
                    tensor.name,
                    None if tensor.name in ragged else tensor.shape[1:],
                    bytes(tensor.data) if tensor.name in shape_tensors else None,
                )
                for tensor in request.inputs
            ]
        )

    return batch_key
