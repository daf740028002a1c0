import asyncio
from types import SimpleNamespace

import pytest

from trimaran.control.revision import SERVING
from trimaran.control.scaling.budget import MemoryBudget
from trimaran.model.errors import ServingError
from trimaran.model.settings import ModelSettings

MIB = 2**20


class Cluster:
    """Stands for the state and the reports. Each model has one worker, which has the model's name."""

    def __init__(self, budget_mib):
        self.worker_bytes, self.revisions, self.evicted = {}, {}, []
        self.idle_s = {}
        self.budget = MemoryBudget(budget_mib * MIB, self, self, self.idle_s.get, self.evict)

    def add(self, model, mib=None, idle_s=10, pinned=False):
        all_instances = [SimpleNamespace(worker_id=model, retiring=False)]
        self.revisions[model] = SimpleNamespace(
            phase=SERVING, all_instances=all_instances, settings=ModelSettings(pinned=pinned)
        )
        self.idle_s[model] = idle_s
        if mib:
            self.worker_bytes[model] = mib * MIB

    def evict(self, model):
        self.evicted.append(model)
        self.revisions[model].all_instances[0].retiring = True

    def models(self):
        return self.revisions

    def of(self, model):
        return [self.revisions[model]] if model in self.revisions else []

    def serving(self, model):
        return dict(enumerate(self.of(model)))

    def admits(self, model, instances=1):
        """Whether there is room without waiting."""

        async def enter():
            async with self.budget.reserve(model, instances, timeout_s=0):
                return True

        try:
            return asyncio.run(enter())
        except ServingError as error:
            if "stayed in use" not in error.message:
                raise
            return False


def test_a_model_starts_only_once_the_evicted_one_has_given_its_memory_back():
    cluster = Cluster(250)
    cluster.add("old", 100, idle_s=50)
    cluster.add("recent", 100)
    assert not cluster.admits("new")
    assert not cluster.admits("new")
    assert cluster.evicted == ["old"]
    cluster.revisions["old"].all_instances.clear()
    assert cluster.admits("new")


@pytest.mark.parametrize("pinned", [False, True])
def test_nothing_is_evicted_or_refused_before_a_size_is_known(pinned):
    cluster = Cluster(250)
    assert cluster.admits("first")
    cluster.add("first", pinned=pinned)
    cluster.budget.enforce()
    assert not cluster.admits("second")
    cluster.worker_bytes["first"] = 100 * MIB
    assert cluster.admits("second")
    assert cluster.evicted == []


def test_a_model_that_grows_costs_an_idle_one_its_place():
    cluster = Cluster(250)
    cluster.add("idle", 100)
    cluster.add("growing", 100, idle_s=0)
    cluster.budget.enforce()
    assert cluster.evicted == []
    cluster.worker_bytes["growing"] = 151 * MIB
    cluster.budget.enforce()
    assert cluster.evicted == ["idle"]


def test_what_could_never_fit_is_refused_and_evicts_nothing():
    cluster = Cluster(350)
    cluster.add("pinned", 200, pinned=True)
    cluster.add("idle", 10)
    cluster.add("wanted", 100)
    with pytest.raises(ServingError, match="it needs 200 MiB, and pinned models hold 200 MiB"):
        cluster.admits("wanted", 2)
    assert cluster.evicted == []


def test_a_model_that_once_outgrew_the_budget_may_start_afresh():
    cluster = Cluster(250)
    for mib in (100, 300):
        cluster.add("leaky", mib)
        cluster.budget.enforce()
    assert cluster.evicted == ["leaky"]
    cluster.revisions["leaky"].all_instances.clear()
    assert cluster.admits("leaky")


def test_a_worker_that_is_stopping_says_nothing_of_its_models_size():
    cluster = Cluster(250)
    cluster.add("model", 100)
    cluster.budget.enforce()
    cluster.evict("model")
    cluster.worker_bytes["model"] = MIB
    with pytest.raises(ServingError, match="it needs 300 MiB"):
        cluster.admits("model", 3)
