"""Goodput, the right answers a second that come within the target, under arrivals that do not wait for answers."""

import tempfile
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import uvloop

from load_tests.client import ClosedLoop, Exchange, connected
from load_tests.models import EMBED, SIMULATED, Model, substitute, write_repository
from load_tests.report import print_table, progress, verdict
from load_tests.servers import Server, serving, trimaran_command, triton_command
from trimaran.model.tensor import Array

LOADS = (0.25, 0.5, 0.75, 1, 1.5, 2)  # as multiples of the capacity
TRIMARAN, TUNED, NO_TIMEOUT = "Trimaran, no tuning", "Triton, tuned", "Triton, no timeout"

_OVERLOAD = "twice capacity"
_DELAYS_MS = (1, 5)
_CONNECTIONS = 256
_SATURATING_CALLS = 32
_BURST_EVERY_S = 0.4


@dataclass(frozen=True)
class Subject:
    title: str
    model: Model
    target_ms: int
    timeouts_ms: tuple[int, ...]  # swept on Triton
    instances: tuple[int, ...]  # Trimaran runs the first; all are swept on Triton


SUBJECTS = {
    "simulated": Subject("Simulated GPU (8 ms + 0.25 ms a row)", SIMULATED, 50, (12, 20, 28, 36), (1,)),
    "minilm": Subject("MiniLM, mixed lengths", EMBED, 100, (10, 20, 35, 55), (2, 1)),
}


@dataclass(frozen=True)
class TritonSettings:
    instances: int
    timeout_ms: int = 0
    delay_ms: int = 0

    def __str__(self) -> str:
        timeout = f"timeout {self.timeout_ms} ms" if self.timeout_ms else "no timeout"
        return f"{timeout}, delay {self.delay_ms} ms, instances {self.instances}"


Goodputs = dict[str, float]  # by phase


class Contest:
    """Every server gets the same arrivals, and only one runs at a time."""

    def __init__(self, subject: Subject, library: Path, launcher: str, phase_s: float) -> None:
        self.subject = subject
        self._library = library
        self._launcher = launcher
        self._phase_s = phase_s
        self._exchanges = [Exchange.of(subject.model.name, question) for question in subject.model.questions(library)]
        self._no_timeout = TritonSettings(subject.instances[0])
        self._tuned: TritonSettings | None = None

    @cached_property
    def capacity_per_s(self) -> float:
        """Trimaran's throughput with plain dynamic batching, when it is never short of work."""
        model = self.subject.model
        with tempfile.TemporaryDirectory() as repository:
            write_repository(self._library, Path(repository), model, self.subject.instances[0], for_triton=False)
            with serving(trimaran_command(self._launcher), Path(repository)) as server:
                return uvloop.run(self._saturate(server))

    async def _saturate(self, server: Server) -> float:
        async with connected(server.ports["http"], 0) as client:
            loop = ClosedLoop(client)
            loop.turns.extend(self._exchanges)
            await loop.grow_to(_SATURATING_CALLS)
            await client.until(lambda: loop.answers > 8 * _SATURATING_CALLS)
            answers, started = loop.answers, time.monotonic()
            await client.until(lambda: time.monotonic() > started + self._phase_s)
            return (loop.answers - answers) / (time.monotonic() - started)

    def compare_day(self) -> None:
        day = self._day()
        ours = self._run(None, day)
        theirs = self._sweep(day)
        assert self._tuned
        rows = []
        for phase, times_s in day.items():
            best = max(theirs, key=lambda settings: theirs[settings][phase])
            ratio = _ratio(ours[phase], theirs[best][phase])
            figures = (len(times_s) / self._phase_s, ours[phase], theirs[best][phase])
            others = (theirs[self._tuned][phase], theirs[self._no_timeout][phase])
            cells = [f"{figure:,.0f}" for figure in (*figures, *others)]
            rows.append([phase, *cells[:3], f"{ratio:.3f}", verdict("1.0", ratio >= 1), *cells[3:], str(best)])
        print(f"\n{self._heading()}, through a day")
        titles = ["Phase", "Offered", "Trimaran", "Triton's best", "Ratio", "Goal", TUNED, NO_TIMEOUT, "Best here"]
        print_table(titles, rows)
        ratio = _ratio(ours[_OVERLOAD], theirs[self._no_timeout][_OVERLOAD])
        print(f"\nTuned is the best over the whole day: {self._tuned}.")
        print(f"At {_OVERLOAD}, {ratio:.1f} times Triton with no timeout. Goal {verdict('2', ratio >= 2)}")

    def compare_loads(self) -> dict[str, list[float]]:
        """Each contender's goodput at each of LOADS."""
        if not self._tuned:
            self._sweep(self._day())
        steps = {f"{load:g}": self._poisson(load) for load in LOADS}
        contenders = {TRIMARAN: None, TUNED: self._tuned, NO_TIMEOUT: self._no_timeout}
        curves = {name: list(self._run(settings, steps).values()) for name, settings in contenders.items()}
        print(f"\n{self._heading()}, by load")
        rows = [[name, *(f"{goodput:,.0f}" for goodput in curve)] for name, curve in curves.items()]
        print_table(["Load, times capacity", *steps], rows)
        kept = _ratio(curves[TRIMARAN][LOADS.index(2)], max(curves[TRIMARAN]))
        print(f"\nAt {_OVERLOAD}, Trimaran keeps {kept:.0%} of its peak. Goal {verdict('85%', kept >= 0.85)}")
        return curves

    def _heading(self) -> str:
        subject = self.subject
        return f"{subject.title}, capacity {self.capacity_per_s:,.0f}/s: answers/s within {subject.target_ms} ms"

    def _day(self) -> dict[str, Array]:
        """A burst comes within 5 ms, and is three quarters of what could be served within the target."""
        burst = np.linspace(0, 0.005, round(0.75 * self.capacity_per_s * self.subject.target_ms / 1000))
        bursts = [start_s + burst for start_s in np.arange(0, self._phase_s, _BURST_EVERY_S)]
        return {
            "quiet": self._poisson(0.05),
            "busy": self._poisson(0.75),
            "bursts": np.sort(np.concatenate([self._poisson(0.1), *bursts])),
            _OVERLOAD: self._poisson(2),
        }

    def _poisson(self, load: float) -> Array:
        """Given how many there are, Poisson arrivals are uniform."""
        count = max(1, round(load * self.capacity_per_s * self._phase_s))
        return np.sort(np.random.default_rng(count).uniform(0, self._phase_s, count))

    def _sweep(self, day: dict[str, Array]) -> dict[TritonSettings, Goodputs]:
        """One setting at a time, each from the best so far."""
        results = {self._no_timeout: self._run(self._no_timeout, day)}
        best = self._no_timeout
        choices = {"timeout_ms": self.subject.timeouts_ms, "instances": self.subject.instances, "delay_ms": _DELAYS_MS}
        for field, values in choices.items():
            for settings in [replace(best, **{field: value}) for value in values]:
                if settings not in results:
                    results[settings] = self._run(settings, day)
            best = max(results, key=lambda settings: sum(results[settings].values()))
        self._tuned = best
        return results

    def _run(self, triton: TritonSettings | None, phases: dict[str, Array]) -> Goodputs:
        """On a new server: Triton with these settings, or Trimaran with the target and nothing else."""
        model = self.subject.model
        with tempfile.TemporaryDirectory() as repository:
            instances = triton.instances if triton else self.subject.instances[0]
            write_repository(self._library, Path(repository), model, instances, for_triton=bool(triton))
            folder = Path(repository, model.scaled_folders[0])
            if triton:
                fields = (
                    f"max_queue_delay_microseconds: {1000 * triton.delay_ms} "
                    f"default_queue_policy {{ default_timeout_microseconds: {1000 * triton.timeout_ms} }}"
                )
                substitute(folder / "config.pbtxt", "dynamic_batching {}", f"dynamic_batching {{ {fields} }}")
            else:
                with (folder / "trimaran.yaml").open("a") as settings:
                    settings.write(f"latency_target_ms: {self.subject.target_ms}\n")
            with serving(triton_command() if triton else trimaran_command(self._launcher), Path(repository)) as server:
                goodputs = uvloop.run(self._offer(server, phases))
        figures = ", ".join(f"{phase}: {goodput:,.0f}" for phase, goodput in goodputs.items())
        progress(f"  {model.name} on {f'Triton ({triton})' if triton else 'Trimaran'}: {figures}")
        return goodputs

    async def _offer(self, server: Server, phases: dict[str, Array]) -> Goodputs:
        """A phase begins once the last has been answered, so no server carries a backlog into it."""
        goodputs = {}
        async with connected(server.ports["http"], _CONNECTIONS) as client:
            await client.offer(self._exchanges, (self._poisson(0.1) / 4).tolist())  # to warm up
            for phase, times_s in phases.items():
                latencies_s = await client.offer(self._exchanges, times_s.tolist())
                goodputs[phase] = np.count_nonzero(latencies_s <= self.subject.target_ms / 1000) / self._phase_s
        return goodputs


def _ratio(ours: float, theirs: float) -> float:
    if theirs:
        return ours / theirs
    return np.inf if ours else np.nan
