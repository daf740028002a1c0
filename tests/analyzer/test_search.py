"""The search, on simulated servers whose best settings are known from a full grid."""

import dataclasses
import itertools
import math
import random
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from trimaran.analyzer.results import Latencies, Memory, Result, Settings, Trial
from trimaran.analyzer.tuning.search import Limits, Space, best_load, best_of, confirm, is_a_gain, search

GIB = 2**30
SPACE = Space(cpus=8, instances=range(1, 17), batch_sizes=range(1, 257), tunes_batching=True)
POOR = Settings(max_batch_size=1, instances=1)
BUDGET = 20


@dataclass
class Surface:
    """A batch takes a fixed time and a time for each row. Threads share `parallel` of that; cores are shared by all."""

    fixed_ms: float
    row_ms: float
    parallel: float = 0
    devices: int = 8
    largest_batch: int = 256  # above it, the model fails to load
    noise: float = 0

    def __post_init__(self):
        self.trials = []
        self.random = random.Random(1)

    def result(self, settings, concurrency):
        busy = min(settings.instances, concurrency)
        largest = 1 if settings.max_queue_delay_us is None else settings.max_batch_size
        rows = min(largest, math.ceil(concurrency / busy))
        threads = settings.threads or max(1, SPACE.cpus // settings.instances)
        batch_ms = (self.fixed_ms + self.row_ms * rows) * (1 - self.parallel + self.parallel / threads)
        batch_ms *= max(1, busy * (threads if self.parallel else 1) / self.devices)
        batch_ms += (settings.max_queue_delay_us or 0) / 1000 * (rows < largest)
        per_s = min(concurrency, busy * rows) / batch_ms * 1000 * self.random.gauss(1, self.noise)
        return Result(
            concurrency=concurrency,
            rate_per_s=None,
            duration_s=1,
            answers=round(per_s),
            failures=0,
            throughput_per_s=per_s,
            goodput_per_s=per_s,
            latency_ms=Latencies(*[concurrency / per_s * 1000] * 7),
            uncorrected_latency_ms=None,
            memory=Memory("model", settings.instances * GIB, 0),
            is_steady=True,
            generator_cpu_share=0,
        )

    def search(self, start, limits, space=SPACE):
        def measure(settings):
            trial = Trial(len(self.trials) + 1, settings, fault="out of memory")
            if settings.max_batch_size <= self.largest_batch:
                trial.best = best_load(lambda count: self.result(settings, count), settings, space, limits)
                trial.fault = limits.fault(trial.best)
            self.trials.append(trial)
            return trial

        best = search(measure, start, space, limits, BUDGET)
        assert best is best_of(self.trials, limits)
        assert len({trial.settings for trial in self.trials}) == len(self.trials) <= BUDGET
        return best

    def optimum(self, limits):
        """Over 180 settings, at 16 loads each."""
        sizes = [2**power for power in range(9) if 2**power <= self.largest_batch]
        loads = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]
        grid = itertools.product(sizes, (1, 2, 4, 8, 16), (1, 2, 4, 8), loads)
        results = [self.result(Settings(size, count, threads, 0), load) for size, count, threads, load in grid]
        return max(result.goodput_per_s for result in results if not limits.fault(result))


SURFACES = {
    "a GPU": Surface(8, 0.25, devices=1),
    "a GPU that runs out of memory": Surface(8, 0.05, devices=1, largest_batch=32),
    "one thread each": Surface(0.1, 5),
    "threads and batches": Surface(20, 4, parallel=0.9),
    "only threads meet the limit": Surface(0, 120, parallel=0.95),
}
STARTS = [POOR, Settings(4, 16, 8, 100_000, (4,)), Settings(32, 2, 1, 0)]


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("start", STARTS, ids=str)
@pytest.mark.parametrize("name", SURFACES)
def test_it_comes_near_the_grids_best_in_a_ninth_of_the_trials(name, start, noise):
    exact, limits = SURFACES[name], Limits(50)
    best = dataclasses.replace(exact, noise=noise).search(start, limits)
    assert not best.fault
    assert exact.result(best.settings, best.best.concurrency).goodput_per_s >= 0.8 * exact.optimum(limits)


def test_it_never_tries_more_instances_than_fit_in_memory():
    surface = Surface(0.1, 5)
    assert surface.search(POOR, Limits(50, host_bytes=3 * GIB)).settings.instances == 3
    assert max(trial.settings.instances for trial in surface.trials) == 3


def test_it_gets_back_under_the_memory_limit():
    best = Surface(0.1, 5).search(replace(POOR, instances=16), Limits(50, host_bytes=2 * GIB))
    assert (best.settings.instances, best.fault) == (2, "")


def test_good_settings_are_kept():
    start = Settings(8, 8, None, 0)
    assert Surface(0, 5).search(start, Limits(50)).settings == start


def test_a_limit_that_nothing_meets_is_reported():
    assert Surface(80, 1).search(POOR, Limits(50)).fault == "over the latency limit"


def test_a_model_without_batches_gets_none():
    surface = Surface(8, 1)
    surface.search(Settings(0, 1), Limits(50), dataclasses.replace(SPACE, batch_sizes=range(0)))
    assert {(trial.settings.max_batch_size, trial.settings.max_queue_delay_us) for trial in surface.trials} == {
        (0, None)
    }


@pytest.mark.parametrize(("parallel", "threads"), [(0, None), (0.9, 2)])
def test_confirming_keeps_only_the_changes_that_pay(parallel, threads):
    surface, limits = Surface(8, 0.25, parallel, devices=2), Limits(50)

    def measure(settings):
        if parallel and not settings.threads:  # the server's own choice is too many here
            return Trial(0, settings, surface.result(replace(settings, threads=8), 64))
        return Trial(0, settings, surface.result(settings, 64))

    assert confirm(measure, Settings(32, 1, 2, 5000, (), 50), POOR, limits).settings == Settings(32, 1, threads, 0)


def test_the_same_settings_are_no_gain_however_they_measure():
    current = Trial(1, POOR, Surface(8, 1).result(POOR, 1))
    twice_as_fast = Surface(4, 0.5).result(POOR, 1)
    assert is_a_gain(Trial(2, replace(POOR, threads=1), twice_as_fast), current, Limits(100))
    assert not is_a_gain(Trial(2, POOR, twice_as_fast), current, Limits(100))
