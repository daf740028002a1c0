import random
from itertools import groupby, pairwise
from math import ceil

import pytest

from tests.control.scaling.simulated_queue import SimulatedQueue
from trimaran.control.activity import ActivityStats
from trimaran.control.scaling.autoscaler import Autoscaler
from trimaran.model.settings import ScalingSettings


class Stepped:
    """An autoscaler whose every wish is granted at once."""

    def __init__(self, instances, **settings):
        self.instances, self.now_s = instances, 0
        self.autoscaler = Autoscaler(ScalingSettings(**{"max_instances": 8} | settings), 0)

    def run(self, seconds, load=0, wait_ms=0, idle_s=0, **fields):
        counts = []
        for _ in range(seconds):
            fields = {"successes": 100} | fields
            stats = ActivityStats(duration_s=1, busy_s=load, queue_s=wait_ms * fields["successes"] / 1000, **fields)
            self.instances = self.autoscaler.decide(self.instances, stats, idle_s, self.now_s)
            self.now_s += 1
            counts.append(self.instances)
        return counts


def test_it_grows_until_the_busy_share_is_on_target():
    assert Stepped(3).run(10, load=2.7) == [3, 3] + [4] * 8


def test_a_long_queue_doubles_it_and_each_step_has_time_to_show():
    assert Stepped(1, max_instances=6).run(10, load=8, wait_ms=900) == [1, 1, 2, 2, 2, 4, 4, 4, 6, 6]


def test_a_queue_that_answers_nothing_is_a_long_one():
    assert Stepped(2, target_busy=1).run(3, load=2, successes=0, queued=5)[-1] == 4


def test_a_model_that_overlaps_its_requests_scales_on_how_many_are_open():
    assert set(Stepped(1).run(10, open_requests=100)) == {1}
    stepped = Stepped(1, target_open_requests=32, scale_down_after_s=5)
    assert stepped.run(10, open_requests=100)[-1] == 4
    assert set(stepped.run(20, open_requests=90)) == {4}
    assert stepped.run(20, open_requests=40)[-1] == 2


def test_a_batching_delay_adds_no_instance():
    assert set(Stepped(1).run(100, load=0.1, wait_ms=500)) == {1}


def test_sequences_that_wait_for_a_slot_add_instances_however_idle_those_are():
    assert Stepped(1).run(3, load=0.01, wait_ms=500, queued=3, open_sequences=7)[-1] == 2


def test_with_a_busy_target_of_one_only_the_queue_counts():
    assert set(Stepped(2, target_busy=1).run(100, load=2.01, wait_ms=19)) == {2}


def test_it_shrinks_only_when_the_whole_period_needed_fewer():
    model = Stepped(6, scale_down_after_s=30)
    assert set(model.run(20, load=0.1) + model.run(1, load=1.6)) == {6}
    assert model.run(10, load=0.1) == [6] * 9 + [3]
    assert model.run(31, load=0.1) == [3] * 30 + [1]


def test_it_does_not_go_back_to_a_count_that_queued_under_the_same_load():
    model = Stepped(1, scale_down_after_s=10)
    model.run(3, load=0.5, wait_ms=40)
    assert set(model.run(200, load=0.5, wait_ms=1)) == {2}
    assert model.run(11, load=0.2)[-1] == 1


@pytest.mark.parametrize(("least", "idle_s", "expected"), [(0, 59, 1), (0, 60, 0), (1, 600, 1)])
def test_only_an_idle_model_with_no_minimum_goes_to_zero(least, idle_s, expected):
    assert Stepped(1, min_instances=least).run(100, idle_s=idle_s, successes=0)[-1] == expected


@pytest.mark.parametrize(("instances", "expected"), [(1, 2), (9, 4), (0, 0)])
def test_new_bounds_apply_at_once_unless_it_sleeps(instances, expected):
    assert Stepped(instances, min_instances=2, max_instances=4).run(1) == [expected]


def random_settings(chance, **fixed):
    least = chance.randint(0, 3)
    chosen = {
        "min_instances": least,
        "max_instances": max(1, least + chance.randint(0, 10)),
        "target_queue_ms": chance.choice([10, 20, 100]),
        "target_busy": chance.choice([0.5, 0.7, 0.9]),
        "scale_down_after_s": chance.choice([10, 30, 60]),
    }
    return ScalingSettings(**chosen | fixed)


@pytest.mark.parametrize("seed", range(20))
def test_under_any_load_it_keeps_its_bounds_and_its_pace(seed):
    chance = random.Random(seed)
    settings = random_settings(chance)
    queue = SimulatedQueue(settings, seed, chance.choice([0.1, 0.5, 3]), instances=max(1, settings.min_instances))
    for _ in range(12):
        queue.run(chance.choice([0, 0, 0.1, 1, 3, 15]), chance.randint(1, 90))
    assert settings.min_instances <= min(queue.counts) <= max(queue.counts) <= settings.max_instances
    stays = [(count, len(list(seconds))) for count, seconds in groupby(queue.counts)]
    for (before, lasted_s), (after, _) in pairwise(stays[1:]):
        assert after <= max(1, 2 * before)
        assert after > before or not after or lasted_s >= settings.scale_down_after_s


@pytest.mark.parametrize("seed", range(20))
def test_under_steady_load_it_settles_near_what_is_needed_and_does_not_flap(seed):
    chance = random.Random(seed)
    settings = random_settings(chance, min_instances=1, max_instances=32, scale_down_after_s=60)
    load = chance.uniform(0.2, 6)
    queue = SimulatedQueue(settings, seed, instances=chance.choice([1, 32]))
    queue.run(load, 240)
    counts = queue.run(load, 360)
    assert len(list(groupby(counts))) <= 2
    assert load / settings.target_busy <= counts[-1] <= ceil(1.7 * load / settings.target_busy) + 1
    assert sum(queue.waits_s[-360:]) / 360 < settings.target_queue_ms / 1000


@pytest.mark.parametrize("seed", range(5))
def test_it_follows_a_load_from_nothing_and_back(seed):
    queue = SimulatedQueue(ScalingSettings(min_instances=0, max_instances=16, scale_down_after_s=20), seed)
    assert queue.run(0, 21)[-1] == 0
    assert queue.run(4, 30)[-1] >= 6
    assert queue.run(0.1, 90)[-1] == 1
    assert queue.run(0, 22)[-1] == 0
