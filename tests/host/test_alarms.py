import asyncio
from time import monotonic_ns

from trimaran.host.alarms import Alarms

MS = 1_000_000


def test_each_callback_rings_once_at_the_last_time_that_it_was_given():
    async def scenario():
        alarms, rung, done, start_ns = Alarms(), [], asyncio.Event(), monotonic_ns()
        first, moved, cancelled = (lambda name=name: rung.append((name, monotonic_ns())) for name in "fmc")
        alarms.call_at(2**70, lambda: rung.append("never"))
        alarms.call_at(start_ns + 30 * MS, done.set)
        alarms.call_at(start_ns + 1 * MS, moved)
        alarms.call_at(start_ns + 2 * MS, cancelled)
        alarms.call_at(start_ns + 5 * MS, first)
        alarms.call_at(start_ns + 20 * MS, moved)
        alarms.cancel(cancelled)
        await done.wait()
        return [(name, time_ns - start_ns) for name, time_ns in rung]

    rung = asyncio.run(scenario())
    assert sorted(name for name, _ in rung) == ["f", "m"]
    assert dict(rung)["f"] >= 5 * MS and dict(rung)["m"] >= 20 * MS
