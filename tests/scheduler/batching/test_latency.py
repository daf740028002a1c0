"""`latency_target_ms`, on a model that costs 8 ms and 0.25 ms a row unless a test says otherwise."""

import random

import pytest

from tests.scheduler.batching.simulation import PADDED, Simulation, encoder_cost_ms, gpu_cost_ms, poisson
from trimaran.model.errors import Code

NOW = 10_000  # after the warm-up
CAPACITY_PER_S = 16 / gpu_cost_ms(16, 1) * 1000


def warmed(target_ms=50, config="", max_rows=16, cost_ms=gpu_cost_ms, **options):
    simulation = Simulation(config, max_rows=max_rows, cost_ms=cost_ms, latency_target_ms=target_ms, **options)
    for turn, rows in enumerate([1, 2, 4, 8] * 4):
        simulation.arrive(500 * turn, rows=min(rows, max(1, max_rows)))
    simulation.run().sent.clear()
    return simulation


def offer(simulation, rate_per_s, duration_ms=2000, start_ms=NOW, lengths=(1,), seed=0, **fields):
    chance = random.Random(seed)
    arrivals = poisson(rate_per_s, start_ms, start_ms + duration_ms, seed)
    return [simulation.arrive(at_ms, length=chance.choice(lengths), **fields) for at_ms in arrivals]


def noisy(cost_ms, sigma=0.1):
    chance = random.Random(0)
    return lambda rows, length: cost_ms(rows, length) * chance.lognormvariate(0, sigma)


def test_a_lone_request_never_waits_whatever_came_before_and_whatever_the_config_says():
    simulation = warmed(config="dynamic_batching { max_queue_delay_microseconds: 5000 preferred_batch_size: [4] }")
    simulation.arrive_many(NOW, 16)
    lone = simulation.arrive(NOW + 12.5)
    assert simulation.run().latency_ms(lone) == pytest.approx(8.25)
    assert simulation.sent[-1].reason == "instance_free"


def test_a_burst_that_is_still_arriving_is_waited_for_but_not_for_long():
    simulation = warmed(instances=2, max_rows=32)
    for step in range(2):
        simulation.arrive(NOW + step)  # each goes alone, and the first ends at 8.25
    for step in range(30):
        simulation.arrive(NOW + 7 + 0.05 * step)
    at_ms, rows, reason = simulation.run().timeline[2]
    assert (rows, reason) == (30, "instance_free")
    assert NOW + 8.45 < at_ms < NOW + 8.6


def test_nothing_waits_where_a_batch_saves_no_work():
    simulation = warmed(500, instances=2, max_rows=32, cost_ms=lambda rows, _: rows)
    simulation.arrive_many(NOW, 32)
    simulation.arrive_many(NOW + 0.01, 2)
    assert simulation.run().timeline[1] == (NOW + 0.01, 2, "instance_free")


def test_waiting_ends_at_the_deadline():
    simulation = warmed(16, max_rows=64)
    simulation.arrive(NOW)
    jobs = [simulation.arrive(NOW + 7 + 0.1 * step) for step in range(40)]
    second = simulation.run().sent[1]
    assert (second.at_ms > NOW + 8.25, second.reason) == (True, "deadline")
    assert 15 < simulation.latency_ms(jobs[0]) <= 16


def test_the_batch_is_the_largest_that_meets_its_earliest_deadline():
    simulation = warmed(20, max_rows=64)
    simulation.arrive(NOW)
    early = simulation.arrive(NOW + 0.1)
    later = simulation.arrive_many(NOW + 8.2, 13)
    simulation.run()
    # 19.6 ms after 0.1, less the first batch's 8.25, leaves 11.45: 13 rows take 11.25.
    assert simulation.timeline[1] == (NOW + 8.25, 13, "deadline")
    assert simulation.in_time([early, *later], 20) == [early, *later]


def test_a_request_is_dropped_when_saving_it_would_lose_many():
    simulation = warmed(20, max_rows=64, cost_ms=lambda rows, _: 8 + 0.25 * rows + 2.5 * (rows == 3))
    simulation.arrive(NOW, rows=3)  # takes longer than expected
    early = simulation.arrive(NOW + 0.1)
    later = simulation.arrive_many(NOW + 5, 10)
    assert simulation.run().endings[early].how == "expired"
    assert simulation.in_time(later, 20) == later


def test_what_cannot_finish_is_refused_at_once_and_retryably():
    simulation = warmed()
    jobs = simulation.arrive_many(NOW, 100)
    assert simulation.run().in_time(jobs, 50) == jobs[:64]
    assert {(simulation.endings[job].how, simulation.endings[job].at_ms) for job in jobs[64:]} == {("refused", NOW)}
    failure = simulation.endings[jobs[-1]].failure
    assert failure.code == Code.UNAVAILABLE
    assert "latency target of 50 ms" in failure.message


def test_a_stuck_instance_does_not_hold_requests_past_their_deadline():
    simulation = warmed(cost_ms=lambda rows, length: 5000 if rows == 3 else gpu_cost_ms(rows, length))
    simulation.arrive(NOW, rows=3)
    queued, later = simulation.arrive(NOW + 1), simulation.arrive(NOW + 1000)
    assert simulation.run().endings[queued].how == "expired"
    assert simulation.latency_ms(queued) <= 50
    assert simulation.endings[later].how == "refused"


def test_an_instance_that_has_gone_is_not_counted_on():
    simulation = warmed(instances=2)
    simulation.at(NOW - 1, lambda: simulation.lose_instance("instance 0"))
    jobs = simulation.arrive_many(NOW, 200)
    assert simulation.run().share(jobs, "refused") == pytest.approx(136 / 200)


def test_with_no_instance_a_request_waits_for_one_until_its_deadline():
    simulation = warmed(5)
    simulation.at(NOW - 1, lambda: simulation.lose_instance("instance 0"))
    missed, served = simulation.arrive(NOW), simulation.arrive(NOW + 10)
    simulation.at(NOW + 12, lambda: simulation.add_instance("replacement"))
    assert [simulation.run().endings[job].how for job in (missed, served)] == ["expired", "answered"]


def test_an_impossible_target_still_serves_what_need_not_wait():
    simulation = warmed(1, instances=2)
    jobs = simulation.arrive_many(NOW, 3)
    assert [simulation.run().endings[job].how for job in jobs] == ["answered", "answered", "refused"]


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("load", [0.1, 0.8])
def test_below_capacity_nothing_is_missed(load, instances):
    simulation = Simulation(max_rows=16, instances=instances, cost_ms=noisy(gpu_cost_ms), latency_target_ms=50)
    jobs = offer(simulation, load * instances * CAPACITY_PER_S)
    assert simulation.run().in_time(jobs, 50) == jobs


@pytest.mark.parametrize(
    "target_ms, max_rows, instances, capacity_per_s",
    [(50, 16, 1, CAPACITY_PER_S), (50, 8, 3, 2400), (30, 64, 1, 1600), (50, 0, 2, 242)],
)
@pytest.mark.parametrize("load", [2, 5])
def test_goodput_stays_level_under_overload(load, target_ms, max_rows, instances, capacity_per_s):
    simulation = warmed(target_ms, max_rows=max_rows, instances=instances, cost_ms=noisy(gpu_cost_ms))
    jobs = offer(simulation, load * capacity_per_s, duration_ms=1000)
    assert len(simulation.run().in_time(jobs, target_ms)) > 0.95 * capacity_per_s
    assert simulation.share(jobs, "expired") < 0.2 * simulation.share(jobs, "refused")


def test_erratic_costs_do_not_turn_away_a_burst_that_fits():
    options = {"max_rows": 32, "instances": 2, "cost_ms": noisy(encoder_cost_ms, 0.3), "padding": PADDED}
    simulation = Simulation(latency_target_ms=100, **options)
    jobs = offer(simulation, 50, lengths=range(5, 40))
    for start_ms in range(NOW + 400, NOW + 2000, 400):
        jobs += [simulation.arrive(start_ms + 0.05 * step, length=5 + step) for step in range(30)]
    assert len(simulation.run().in_time(jobs, 100)) > 0.97 * len(jobs)


def test_goodput_stays_level_with_padding():
    def goodput(rate_per_s):
        options = {"max_rows": 32, "instances": 2, "cost_ms": noisy(encoder_cost_ms), "padding": PADDED}
        simulation = Simulation(latency_target_ms=100, **options)
        jobs = offer(simulation, rate_per_s, lengths=range(5, 40))
        return len(simulation.run().in_time(jobs, 100)) / 2

    assert 480 < goodput(500) < min(goodput(1000), goodput(2000))


def test_under_overload_the_lower_priority_gives_way():
    simulation = warmed(config="dynamic_batching { priority_levels: 2 default_priority_level: 2 }")
    urgent = offer(simulation, 0.5 * CAPACITY_PER_S, priority=1)
    rest = offer(simulation, 2 * CAPACITY_PER_S, seed=1)
    assert simulation.run().in_time(urgent, 50) == urgent
    assert len(simulation.in_time(urgent + rest, 50)) > 0.9 * 2 * CAPACITY_PER_S


def test_it_recovers_from_a_slow_spell():
    simulation = warmed()
    simulation.cost_ms = lambda *batch: gpu_cost_ms(*batch) * (10 if simulation.now_ms < NOW + 5000 else 1)
    offer(simulation, 800, duration_ms=8000)
    afterwards = offer(simulation, 800, start_ms=NOW + 8000, duration_ms=1000)
    assert simulation.run().in_time(afterwards, 50) == afterwards
