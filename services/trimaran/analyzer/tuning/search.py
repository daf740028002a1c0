"""Chooses what to measure next. It does no I/O: the caller's functions do the measuring.

Settings are found by pattern search. From the best so far it tries a few moves, likeliest first, and follows one for
as long as it pays. Some moves change two settings at once, because batching gains nothing from either alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from trimaran.analyzer.results import Memory, Result, Settings, Trial

MIN_GAIN = 1.05  # a smaller one may be noise
_MAX_FAILED_SHARE = 0.01
_FIRST_BATCH_SIZE = 8

Move = Callable[[Settings], Settings]


@dataclass(frozen=True)
class Limits:
    latency_ms: float
    percentile: str = "p99"  # a field of `Latencies`
    host_bytes: int | None = None
    gpu_bytes: int | None = None

    def latency_of(self, result: Result) -> float:
        return float(getattr(result.latency_ms, self.percentile, "inf"))

    def load_fault(self, result: Result) -> str:
        if result.failures > _MAX_FAILED_SHARE * result.answers:
            return "requests fail"
        return "over the latency limit" if self.latency_of(result) > self.latency_ms else ""

    def memory_excess(self, memory: Memory | None, growth: float = 1) -> float:
        """Above 1 if it is over a limit."""
        used = [(memory.host_bytes, self.host_bytes), (memory.gpu_bytes, self.gpu_bytes)] if memory else []
        return max((growth * size / limit for size, limit in used if limit), default=0)

    def fault(self, result: Result) -> str:
        return "over the memory limit" if self.memory_excess(result.memory) > 1 else self.load_fault(result)

    def merit(self, result: Result | None) -> tuple[int, float]:
        """Goodput within the limits. Outside them, nearness to them."""
        if result is None:
            return 0, 0
        if (excess := self.memory_excess(result.memory)) > 1:
            return 1, 1 / excess
        if self.load_fault(result):
            return 2, result.answers / max(1, result.answers + result.failures) / self.latency_of(result)
        return 3, result.goodput_per_s

    def is_better(self, result: Result | None, other: Result | None) -> bool:
        rank, figure = self.merit(other)
        return self.merit(result) > (rank, figure * MIN_GAIN)


@dataclass(frozen=True)
class Space:
    cpus: int
    instances: range
    batch_sizes: range  # empty for a model that takes no batches
    tunes_batching: bool  # false for sequences, which have a batcher of their own
    request_rows: int = 1
    max_concurrency: int = 256


def best_load(measure: Callable[[int], Result], settings: Settings, space: Space, limits: Limits) -> Result:
    """The concurrency with the most goodput within the latency limit. It starts with a full batch for each instance."""
    batch = 1 if settings.max_queue_delay_us is None else max(1, settings.max_batch_size // space.request_rows)
    concurrency = min(settings.instances * batch, space.max_concurrency)
    best = measure(concurrency)
    too_many = 0
    while limits.load_fault(best) and concurrency > 1:
        # By Little's law, a busy server's latency is in proportion to what is in flight.
        fitting = int(concurrency * limits.latency_ms / limits.latency_of(best))
        too_many, concurrency = concurrency, max(1, min(concurrency // 2, fitting))
        best = measure(concurrency)
    while not limits.fault(best) and not too_many and concurrency < space.max_concurrency:
        result = measure(more := min(2 * concurrency, space.max_concurrency))
        if limits.load_fault(result):
            too_many = more
        elif limits.is_better(result, best):
            best, concurrency = result, more
        else:
            return best
    if not limits.fault(best) and (between := (concurrency + too_many) // 2) > concurrency:
        result = measure(between)
        return result if limits.is_better(result, best) else best
    return best


def search(measure: Callable[[Settings], Trial], start: Settings, space: Space, limits: Limits, budget: int) -> Trial:
    """Returns the best of at most `budget` trials, of which the first is `start`."""
    best = measure(start)
    tried = {start}
    has_improved = best.best is not None
    while has_improved:
        has_improved = False
        for move in _moves(space, limits):
            while len(tried) < budget and (settings := move(best.settings)) not in tried:
                if _cannot_fit(settings, best, limits):
                    break
                tried.add(settings)
                trial = measure(settings)
                if not limits.is_better(trial.best, best.best):
                    break
                best, has_improved = trial, True
    return best


def confirm(measure: Callable[[Settings], Trial], best: Settings, start: Settings, limits: Limits) -> Trial:
    """Measures the winner afresh, since the best of many noisy figures flatters itself, and drops what it can spare.

    A queue delay is among those: it is free under full load, where batches fill at once, and costs at any other.
    """
    winner = kept = measure(best)
    plainer = {
        "threads": start.threads if best.instances == start.instances or not start.threads else best.threads,
        "latency_target_ms": start.latency_target_ms,
        "max_queue_delay_us": best.max_queue_delay_us and 0,
    }
    for name, value in plainer.items():
        if getattr(best, name) != value:
            trial = measure(replace(kept.settings, **{name: value}))
            if not trial.fault and not limits.is_better(winner.best, trial.best):
                kept = trial
    return kept


def best_of(trials: Sequence[Trial], limits: Limits) -> Trial:
    """What `search` would return if it stopped after these."""
    best = trials[0]
    for trial in trials[1:]:
        if limits.is_better(trial.best, best.best):
            best = trial
    return best


def is_a_gain(best: Trial, current: Trial, limits: Limits) -> bool:
    """`confirm` may have dropped every change, and then any difference is noise."""
    return best.settings != current.settings and not best.fault and limits.is_better(best.best, current.best)


def _cannot_fit(settings: Settings, known: Trial, limits: Limits) -> bool:
    """Memory grows with instances, and a trial that would run out of it is better not run."""
    growth = settings.instances / known.settings.instances
    return growth > 1 and limits.memory_excess(known.best.memory if known.best else None, growth) > 1


def _moves(space: Space, limits: Limits) -> Iterator[Move]:
    batches = bool(space.batch_sizes) and space.tunes_batching
    if batches:
        yield partial(_batch_at_once, space)
        yield partial(_merge_instances, space)
    if space.batch_sizes:
        yield partial(_scale_batch, space, 2)
    yield partial(_scale_instances, space, 2)
    yield partial(_scale_instances, space, 0.5)
    if space.batch_sizes:
        yield partial(_scale_batch, space, 0.5)
    yield partial(_scale_threads, space, 2)
    yield partial(_scale_threads, space, 0.5)
    if batches:
        yield partial(_wait_for_batch, round(limits.latency_ms * 1000 / 10))
        yield partial(_aim_at, limits.latency_ms)
    yield partial(_scale_instances, space, 0)
    yield partial(_add_instances, space, 1)
    yield partial(_add_instances, space, -1)


def _clamp(value: float, allowed: range) -> int:
    return min(max(int(value), allowed[0]), allowed[-1])


def _batch_at_once(space: Space, settings: Settings) -> Settings:
    size = settings.max_batch_size
    if settings.max_queue_delay_us is None or size < 2 * space.request_rows:
        size = _clamp(max(size, _FIRST_BATCH_SIZE * space.request_rows), space.batch_sizes)
    return replace(settings, max_batch_size=size, max_queue_delay_us=0, preferred_batch_sizes=())


def _merge_instances(space: Space, settings: Settings) -> Settings:
    """Instances that share a device also share the queue, so their batches stay small. Halving them may not show it."""
    fewest = _add_instances(space, -settings.instances, settings)
    return _scale_batch(space, settings.instances / fewest.instances, fewest)


def _scale_batch(space: Space, factor: float, settings: Settings) -> Settings:
    size = _clamp(settings.max_batch_size * factor, space.batch_sizes)
    if size == settings.max_batch_size or (space.tunes_batching and settings.max_queue_delay_us is None):
        return settings
    return replace(settings, max_batch_size=size, preferred_batch_sizes=())


def _scale_instances(space: Space, factor: float, settings: Settings) -> Settings:
    return _add_instances(space, int(settings.instances * factor) - settings.instances, settings)


def _add_instances(space: Space, added: int, settings: Settings) -> Settings:
    """Threads that were set are shared out again, as the server does with those that were not."""
    instances = _clamp(settings.instances + added, space.instances)
    if instances == settings.instances:
        return settings
    return replace(settings, instances=instances, threads=settings.threads and max(1, space.cpus // instances))


def _scale_threads(space: Space, factor: float, settings: Settings) -> Settings:
    current = settings.threads or max(1, space.cpus // settings.instances)
    threads = _clamp(current * factor, range(1, space.cpus + 1))
    return settings if threads == current else replace(settings, threads=threads)


def _wait_for_batch(delay_us: int, settings: Settings) -> Settings:
    return settings if settings.max_queue_delay_us is None else replace(settings, max_queue_delay_us=delay_us)


def _aim_at(target_ms: float, settings: Settings) -> Settings:
    return settings if settings.max_queue_delay_us is None else replace(settings, latency_target_ms=target_ms)
