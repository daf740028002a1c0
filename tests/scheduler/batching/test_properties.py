"""What holds for every batcher, under random settings and random traffic."""

import random

import pytest

from tests.scheduler.batching.simulation import PADDED, Simulation, length_of, poisson

REQUESTS_MS = 600


def random_policy(chance):
    return (
        f"max_queue_size: {chance.choice([0, 0, 3, 20])} timeout_action: {chance.choice(['REJECT', 'DELAY'])} "
        f"default_timeout_microseconds: {chance.choice([0, 0, 4000, 30_000])} allow_timeout_override: true"
    )


def random_simulation(chance, *, refuses):
    max_rows = chance.choice([1, 4, 8, 32])
    fields = f"max_queue_delay_microseconds: {chance.choice([0, 500, 5000])} "
    fields += f"preferred_batch_size: {chance.sample(range(1, max_rows + 1), chance.randint(0, min(2, max_rows)))} "
    settings = {"padding": chance.choice([None, PADDED])}
    if refuses:
        fields += f"priority_levels: 3 default_priority_level: 2 default_queue_policy {{ {random_policy(chance)} }} "
        fields += f"priority_queue_policy {{ key: 1 value {{ {random_policy(chance)} }} }}"
        settings["latency_target_ms"] = chance.choice([None, None, 3, 20, 100])
        settings["queue"] = {"max_requests": chance.choice([None, 30]), "timeout_ms": chance.choice([None, 40])}
    simulation = Simulation(
        chance.choice(["", *[f"dynamic_batching {{ {fields} }}"] * 5]),
        max_rows=max_rows,
        instances=chance.randint(1, 3),
        cost_ms=lambda rows, length: chance.uniform(1, 3) + 0.02 * rows * length,
        **settings,
    )
    jobs = [
        simulation.arrive(
            at_ms,
            rows=chance.choice([1, 1, 1, chance.randint(1, max_rows)]),
            length=chance.choice([1, 2, 2, 3, 9, chance.randint(0, 40)]),
            priority=chance.randint(0, 4),
            timeout_us=chance.choice([0, 0, 2000]),
        )
        for at_ms in poisson(chance.choice([100, 500, 1500]), 0, REQUESTS_MS, chance.random())
    ]
    return simulation, jobs, max_rows, settings


@pytest.mark.parametrize("seed", range(80))
def test_every_request_ends_once_and_every_batch_is_sound(seed):
    chance = random.Random(seed)
    simulation, jobs, max_rows, settings = random_simulation(chance, refuses=True)
    for job in chance.sample(jobs, len(jobs) // 10):
        simulation.at(job.arrived_ns / 1e6 + chance.uniform(0.001, 10), lambda job=job: simulation.cancel(job))

    assert simulation.run().endings.keys() == set(jobs)  # the simulation itself catches a second ending
    assert len(simulation.batcher) == 0
    longest_wait_ms = min(settings["queue"]["timeout_ms"] or 1e9, 1.5 * (settings["latency_target_ms"] or 1e9) + 50)
    for batch in simulation.sent:
        assert 0 < batch.rows <= max_rows
        assert settings["padding"] or len(set(map(length_of, batch.jobs))) == 1
        assert all(batch.at_ms - job.arrived_ns / 1e6 <= longest_wait_ms + 1e-6 for job in batch.jobs)


@pytest.mark.parametrize("seed", range(40))
def test_no_request_is_starved(seed):
    """Once its delay is over, the oldest request is in the very next batch."""
    simulation, jobs, _, _ = random_simulation(random.Random(seed), refuses=False)
    waiting = dict.fromkeys(jobs)
    for batch in simulation.run().sent:
        oldest = next(iter(waiting))
        assert oldest in batch.jobs or batch.at_ms - oldest.arrived_ns / 1e6 < 5
        for job in batch.jobs:
            del waiting[job]
    assert not waiting
