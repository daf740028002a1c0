import random

import pytest

from trimaran.control.scaling.budget import IDLE_S, ModelMemory, choose_evictions


def usage(model, idle_s, size_bytes=10, leaving_bytes=0, is_pinned=False):
    return ModelMemory(model, size_bytes, leaving_bytes, idle_s, is_pinned)


def test_the_least_recently_used_go_first_and_no_more_than_must():
    usages = [usage("recent", 5), usage("oldest", 50), usage("old", 20)]
    assert choose_evictions(usages, 30) == []
    assert choose_evictions(usages, 29) == ["oldest"]
    assert choose_evictions(usages, 10) == ["oldest", "old"]


def test_pinned_models_and_those_in_use_stay_even_if_that_is_too_much():
    assert choose_evictions([usage("pinned", 99, is_pinned=True), usage("busy", 1), usage("idle", 2)], 0) == ["idle"]


def test_memory_that_is_on_its_way_out_costs_no_other_model_its_place():
    assert choose_evictions([usage("leaving", 99, 0, leaving_bytes=10), usage("idle", 50)], 10) == []


@pytest.mark.parametrize("seed", range(50))
def test_the_rest_fit_whenever_they_can(seed):
    chance = random.Random(seed)
    usages = [
        usage(str(number), chance.uniform(0, 9), chance.randint(1, 50), is_pinned=chance.random() < 0.2)
        for number in range(chance.randint(1, 30))
    ]
    limit_bytes = chance.randint(0, 500)
    chosen = choose_evictions(usages, limit_bytes)
    may_go = [each for each in usages if each.idle_s >= IDLE_S and not each.is_pinned]
    assert chosen == [each.model for each in sorted(may_go, key=lambda each: -each.idle_s)][: len(chosen)]
    assert sum(each.staying_bytes for each in usages if each.model not in chosen) <= limit_bytes or len(chosen) == len(
        may_go
    )
    assert not chosen or sum(each.staying_bytes for each in usages if each.model not in chosen[:-1]) > limit_bytes
