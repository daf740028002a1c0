"""How hard a service's own process works. Each has one thread, so one busy core is its limit."""

import asyncio
from time import monotonic_ns, process_time

import psutil

from trimaran.telemetry.distributions import Timings
from trimaran.telemetry.prometheus import Family, Labels, Page

PROCESS_FAMILIES = (
    CPU_TIME := Family("trimaran_process_cpu_seconds_total", "counter", "CPU time of a service's process"),
    MEMORY := Family("trimaran_process_memory_bytes", "gauge", "Resident memory of a service's process"),
    LAG := Family("trimaran_process_lag_seconds", "histogram", "How late a service's event loop ran a timer"),
)

_BEAT_NS = 100_000_000


class ProcessMeter:
    """Needs a running event loop. What arrives on a socket waits about as long as its timer does."""

    def __init__(self, part: str, replica: int) -> None:
        self._labels = Labels([("part", part), ("replica", str(replica))])
        self._lag = Timings()
        self._set_timer()

    def render(self) -> str:
        page = Page()
        page.add(CPU_TIME, self._labels, round(process_time(), 3))
        page.add(MEMORY, self._labels, psutil.Process().memory_info().rss)
        page.add_timings(LAG, self._labels, self._lag)
        return page.text()

    def _set_timer(self) -> None:
        asyncio.get_running_loop().call_later(_BEAT_NS / 1e9, self._beat, monotonic_ns() + _BEAT_NS)

    def _beat(self, due_ns: int) -> None:
        self._lag.observe(max(0, monotonic_ns() - due_ns))
        self._set_timer()
