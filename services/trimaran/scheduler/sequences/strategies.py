"""How one instance batches its sequences. Each offers one request at a time, so no batch has two of a sequence."""

from copy import deepcopy
from math import ceil

from trimaran.model.errors import Failure
from trimaran.model.request import Request
from trimaran.model.settings import QueueSettings
from trimaran.scheduler.batching.choose import batch_key_for
from trimaran.scheduler.batching.dynamic import BatchKey, DynamicBatcher
from trimaran.scheduler.batching.interface import NEVER, Batch, Batcher, Reason
from trimaran.scheduler.batching.queue import RequestQueue
from trimaran.scheduler.job import Job
from trimaran.scheduler.sequences.controls import Controls, zeros
from trimaran.wire.proto.model_config_pb2 import ModelConfig, ModelDynamicBatching

# What is offered has been admitted already.
_UNLIMITED = QueueSettings(max_requests=2**63 - 1, max_bytes=2**63 - 1)


def slots_per_instance(config: ModelConfig) -> int:
    return config.sequence_batching.oldest.max_candidate_sequences or max(1, config.max_batch_size)


def create_strategy(config: ModelConfig, controls: Controls) -> Batcher:
    """A job that is added to it carries its slot number in `job.slot`."""
    if not config.sequence_batching.HasField("oldest"):
        return DirectBatcher(config, controls)
    oldest = config.sequence_batching.oldest
    batching = ModelDynamicBatching(
        preferred_batch_size=oldest.preferred_batch_size,
        max_queue_delay_microseconds=oldest.max_queue_delay_microseconds,
    )
    return DynamicBatcher(
        RequestQueue(batching, _UNLIMITED), _batch_key(config), max(1, config.max_batch_size), batching
    )


class DirectBatcher(Batcher):
    """A sequence's slot is its row. The oldest request goes first, joined by those whose shapes match."""

    def __init__(self, config: ModelConfig, controls: Controls) -> None:
        direct = config.sequence_batching.direct
        self._slots = slots_per_instance(config)
        self._delay_ns = direct.max_queue_delay_microseconds * 1000
        # Rounded first, because the fraction is stored in 32 bits: 0.3 of 10 slots must be 3.
        self._enough_jobs = ceil(round(direct.minimum_slot_utilization * self._slots, 4))
        self._batch_key = _batch_key(config)
        self._not_ready = {tensor.name: tensor for tensor in controls.not_ready}
        self._shape_tensors = {spec.name for spec in config.input if spec.is_shape_tensor}
        self._jobs: dict[int, Job] = {}  # by slot, in the order in which they were offered
        self._delay_ends_ns = NEVER

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job, now_ns: int) -> None:
        if self._batch_key is not None:
            job.batch_key = self._batch_key(job.request)
        self._jobs[job.slot] = job

    def remove(self, job: Job) -> None:
        del self._jobs[job.slot]

    def clear(self) -> list[Job]:
        jobs, self._jobs = list(self._jobs.values()), {}
        return jobs

    def expire(self, now_ns: int) -> list[tuple[Job, Failure]]:
        self._delay_ends_ns = NEVER  # it matters only if the instance is free, and asks
        return []

    def take(self, worker_id: str, now_ns: int) -> Batch | None:
        if not self._jobs:
            return None
        first = next(iter(self._jobs.values()))
        jobs = {slot: job for slot, job in self._jobs.items() if job.batch_key == first.batch_key}
        reason: Reason = "full" if len(jobs) == self._slots else "instance_free"
        if self._delay_ns and len(jobs) < self._enough_jobs:
            delay_ends_ns = min(job.arrived_ns for job in jobs.values()) + self._delay_ns
            if delay_ends_ns > now_ns:
                self._delay_ends_ns = delay_ends_ns
                return None
            reason = "delay"
        if len(jobs) < len(self._jobs):
            reason = "no_matching_shape"
        for slot in jobs:
            del self._jobs[slot]
        requests = self._rows(jobs, first.request)
        return Batch([jobs[slot] for slot in sorted(jobs)], requests, len(requests), reason)

    def wake_ns(self) -> int:
        return self._delay_ends_ns

    def _rows(self, jobs: dict[int, Job], model: Request) -> list[Request]:
        """Rows below the last that have no request get a filler: zeros in the shapes of `model`, marked not ready."""
        rows = max(jobs) + 1
        if rows == len(jobs):
            return [jobs[slot].request for slot in range(rows)]
        blank = [
            tensor
            if tensor.name in self._shape_tensors
            else self._not_ready.get(tensor.name) or zeros(tensor.name, tensor.datatype, tensor.shape)
            for tensor in model.inputs
        ]
        # A worker takes so low a call number for one that nobody waits for, and keeps no account of its responses.
        return [jobs[slot].request if slot in jobs else Request(blank, model.outputs, slot + 1) for slot in range(rows)]


def _batch_key(config: ModelConfig) -> BatchKey:
    """States are inputs too, and theirs may be the only shapes that vary."""
    config = deepcopy(config)
    for state in config.sequence_batching.state:
        config.input.add(name=state.input_name, dims=state.dims)
    return batch_key_for(config)
