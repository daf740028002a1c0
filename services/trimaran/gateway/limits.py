"""Limits that hold on every protocol."""

from collections.abc import Sequence
from math import prod

from trimaran.model.errors import ServingError, invalid
from trimaran.model.options import LimitOptions
from trimaran.model.tensor import Tensor

# A call that needs no credential has no use for more, so an anonymous caller cannot make the server hold more.
MAX_HEALTH_CHECK_BYTES = 1024


def check_inputs(limits: LimitOptions, inputs: list[Tensor]) -> None:
    """Admission does this for every request. A decoder checks a limit sooner only where that bounds its own work."""
    check_tensor_count(limits, len(inputs))
    for tensor in inputs:
        check_shape(limits, tensor.name, tensor.shape)


def check_tensor_count(limits: LimitOptions, count: int) -> None:
    if count > limits.max_tensors:
        raise too_many_tensors(limits)


def too_many_tensors(limits: LimitOptions) -> ServingError:
    return invalid(f"the request has more than {limits.max_tensors} inputs or outputs; see --max-tensor-count")


def check_shape(limits: LimitOptions, name: str, shape: Sequence[int]) -> None:
    if len(shape) > limits.max_rank:
        raise invalid(
            f"Unable to parse 'shape': input '{name}' has more than {limits.max_rank} dimensions; see --max-tensor-rank"
        )
    if (elements := prod(shape)) > limits.max_elements:
        raise invalid(
            f"input '{name}' has too large a shape: {elements} elements, and the limit is {limits.max_elements}; "
            "see --max-tensor-elements"
        )


def too_slow(limits: LimitOptions) -> str:
    return f"the request did not arrive within {limits.receive_timeout_s} s; see --receive-timeout-secs"
