"""What a config says of its tensors' first axis, beyond `max_batch_size`. Both marks are keys of its `parameters`."""

from collections.abc import Mapping
from typing import Any

# From auto-complete: the axis only looks like a batch, so a request is neither split nor held to max_batch_size.
WHOLE_REQUESTS = "whole_requests"
# To auto-complete: max_batch_size is written as 0, which protobuf cannot tell from one that is left out.
WRITTEN_ZERO = "max_batch_size_is_written_as_0"


def has_batcher(config: Mapping[str, Any]) -> bool:
    """Whether its author has asked for requests to share a run."""
    return "dynamic_batching" in config or "sequence_batching" in config


def runs_whole_requests(config: Mapping[str, Any]) -> bool:
    mark = config.get("parameters", {}).get(WHOLE_REQUESTS, {})
    return mark.get("string_value") == "true" and bool(config.get("max_batch_size")) and not has_batcher(config)
