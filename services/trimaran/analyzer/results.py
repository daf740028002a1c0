"""The figures of a run. These fields are the public format of --json and --csv."""

from typing import Literal

from msgspec import Struct, field


class Latencies(Struct):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    p999: float
    max: float


class Phases(Struct):
    """A request's mean time in each."""

    queue: float
    compute_input: float
    compute_infer: float
    compute_output: float
    other: float  # the rest of what the client waited: the network, the protocol and the client itself


class Memory(Struct):
    scope: Literal["model", "machine"]
    host_bytes: int
    gpu_bytes: int


class Result(Struct, kw_only=True):
    """Of one load."""

    trial: int | None = None  # `tune`'s, from 1
    concurrency: int | None
    rate_per_s: float | None
    duration_s: float
    answers: int
    failures: int
    throughput_per_s: float
    goodput_per_s: float  # answers within the latency limit
    latency_ms: Latencies | None  # free of coordinated omission
    uncorrected_latency_ms: Latencies | None  # from sending to the answer
    first_response_ms: Latencies | None = None
    responses_per_s: float | None = None
    phases_ms: Phases | None = None
    mean_batch_size: float | None = None
    memory: Memory | None = None
    is_steady: bool
    generator_cpu_share: float
    errors: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def load(self) -> str:
        return f"{self.rate_per_s:,g}/s offered" if self.rate_per_s else f"{self.concurrency:,} in flight"


class Settings(Struct, frozen=True):
    """What `tune` changes."""

    max_batch_size: int
    instances: int
    threads: int | None = None  # None: the server chooses
    max_queue_delay_us: int | None = None  # None: no dynamic batching
    preferred_batch_sizes: tuple[int, ...] = ()
    latency_target_ms: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.instances} instance{'s' * (self.instances != 1)}"]
        if self.threads:
            parts.append(f"{self.threads} thread{'s' * (self.threads != 1)}")
        if self.max_batch_size:
            parts.append(f"batch {self.max_batch_size}")
            delay_us = self.max_queue_delay_us
            parts.append("no dynamic_batching" if delay_us is None else f"delay {delay_us / 1e3:g} ms")
        if self.preferred_batch_sizes:
            parts.append(f"preferring {'/'.join(map(str, self.preferred_batch_sizes))}")
        if self.latency_target_ms:
            parts.append(f"target {self.latency_target_ms:g} ms")
        return ", ".join(parts)


class Trial(Struct):
    number: int
    settings: Settings
    best: Result | None = None  # of its loads; None if it could not run
    fault: str = ""  # why it could not run, or the limit that it breaks


class Report(Struct, kw_only=True):
    format: int = 1
    command: Literal["bench", "tune"]
    model: str
    server: str
    protocol: str
    started: str  # ISO 8601
    latency_limit_ms: float | None
    is_complete: bool = False
    results: list[Result] = field(default_factory=list)
    # Only from `tune`:
    percentile: str = "p99"  # which the latency limit applies to
    trials: list[Trial] = field(default_factory=list)
    best_trial: int | None = None
    verdict: str = ""
    diff: str = ""
