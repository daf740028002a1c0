"""Which batcher a model's config asks for."""

from collections.abc import Hashable

from trimaran.model.request import Request
from trimaran.model.settings import ModelSettings
from trimaran.model.tensor import Shape, Tensor
from trimaran.scheduler.batching.dynamic import BatchKey, DynamicBatcher, PaddingBatcher, QueueBatcher
from trimaran.scheduler.batching.interface import Batcher
from trimaran.scheduler.batching.latency import LatencyBatcher
from trimaran.scheduler.batching.lengths import Lengths
from trimaran.scheduler.batching.queue import RequestQueue
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def choose_batcher(config: ModelConfig, settings: ModelSettings) -> Batcher:
    queue = RequestQueue(config.dynamic_batching, settings.queue)
    max_rows = config.max_batch_size
    lengths = Lengths(settings.padding, max_rows) if settings.padding else None
    batch_key = batch_key_for(config, lengths) if max_rows else None
    if settings.latency_target_ms:
        return LatencyBatcher(queue, batch_key, max(1, max_rows), settings.latency_target_ms, lengths)
    if lengths:
        return PaddingBatcher(queue, batch_key, max_rows, config.dynamic_batching, lengths)
    if config.HasField("dynamic_batching") and max_rows:
        return DynamicBatcher(queue, batch_key, max_rows, config.dynamic_batching)
    return QueueBatcher(queue)


def batch_key_for(config: ModelConfig, lengths: Lengths | None = None) -> BatchKey:
    """Requests batch when they have the same inputs, equal shapes (unless ragged or padded) and equal shape tensors."""
    ragged = {spec.name for spec in config.input if spec.allow_ragged_batch}
    shape_tensors = {spec.name for spec in config.input if spec.is_shape_tensor}
    if not any(
        spec.optional or spec.is_shape_tensor or (-1 in spec.dims and spec.name not in ragged) for spec in config.input
    ):
        return None

    if len(config.input) == 1 and not (config.input[0].optional or shape_tensors or lengths):
        return lambda request: request.inputs[0].shape[1:]

    padded_axes = lengths.axes if lengths else {}

    def fixed_shape(tensor: Tensor) -> Shape:
        if axis := padded_axes.get(tensor.name):
            return tensor.shape[1:axis] + tensor.shape[axis + 1 :]
        return tensor.shape[1:]

    def batch_key(request: Request) -> Hashable:
        if lengths:
            lengths.check(request)
        return frozenset(
            [
                (
                    tensor.name,
                    None if tensor.name in ragged else fixed_shape(tensor),
                    bytes(tensor.data) if tensor.name in shape_tensors else None,
                )
                for tensor in request.inputs
            ]
        )

    return batch_key
