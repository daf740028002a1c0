"""Random ensembles under random events: every request ends exactly once, rightly, and leaves nothing behind."""

import random
from collections import Counter, defaultdict

import pytest

from tests.scheduler.made_up import DECOUPLED, Call, Repository, step, values
from trimaran.model.errors import CANCELLED
from trimaran.model.options import ServerOptions
from trimaran.scheduler.cache.response_cache import open_cache

CACHED = "response_cache { enable: true }"


def mix(a, b):
    return (3 * a + 5 * b + 1) % 1009


class World:
    """Each model and ensemble maps `a` and `b` to `y`, so any may be a step. One step of the top one may stream."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.repo = Repository(open_cache(ServerOptions(cache_options={"local": {"size": "4000"}})))
        self.models = [self.repo.model(f"m{n}", "a b", config=self.random.choice(["", CACHED])) for n in range(3)]
        self.models[0].at_once = lambda a, b: {"y": mix(a, b)}
        self.models[1].room = self.random.choice([2, 1000, 1000])
        self.models.append(self.repo.model("source", "a b", config=DECOUPLED))
        self.graphs = {}
        self.sent = defaultdict(int)  # by job
        self._add_ensemble("inner", ["m0", "m1", "m2"], may_stream=False)
        self.top = self._add_ensemble("top", ["m0", "m1", "m2", "inner"], may_stream=self.random.random() < 0.5)

    def expected(self, name, a, b, outputs=("y",)):
        """Its responses. A tensor that streams is a list here."""
        if name == "source":
            return [{"y": mix(a, b) + index} for index in range(a % 4)]
        if name not in self.graphs:
            return [{"y": mix(a, b)}]
        known = {"a": a, "b": b}
        for tensor, (model, *inputs) in self.graphs[name].items():
            given = [known[each] for each in inputs]
            made = [response["y"] for row in _rows(given) for response in self.expected(model, *row)]
            known[tensor] = made if model == "source" or any(isinstance(each, list) for each in given) else made[0]
        return [dict(zip(outputs, row, strict=True)) for row in _rows([known[each] for each in outputs])]

    def work(self, may_fail):
        """One model takes one step with one of its jobs. False if none has any."""
        jobs = [(model, job) for model in self.models for job in model.jobs]
        if not jobs:
            return False
        model, job = self.random.choice(jobs)
        responses = self.expected(model.revision.model, **values(job.request.inputs))
        if may_fail and self.random.random() < 0.03:
            model.raises("it broke", job)
        elif not job.started_ns:
            model.begin(job)
        elif not model.signature.decoupled:
            model.answer(job, **responses[0])
        elif self.sent[job] < len(responses):
            self.sent[job] += 1
            model.send(job, **responses[self.sent[job] - 1])
        else:
            model.answer(job)
        return True

    def _add_ensemble(self, name, members, may_stream):
        graph = self.graphs[name] = {}
        names = [f"t{n}" for n in range(self.random.randint(1, 5))] + ["y"]
        streaming = self.random.choice(names) if may_stream else None
        for tensor in names:
            model = "source" if tensor == streaming else self.random.choice(members)
            graph[tensor] = (model, *self.random.choices(["a", "b", *graph], k=2))
        steps = [step(model, f"a={a} b={b}", f"y={tensor}") for tensor, (model, a, b) in graph.items()]
        self.random.shuffle(steps)
        limit = f"max_inflight_requests: {self.random.randint(0, 2)}"
        config = "" if may_stream else self.random.choice(["", CACHED])
        return self.repo.ensemble(name, "a b", " ".join(names), *steps, limit, config=config, queue={"max_requests": 8})


def _rows(columns):
    length = min((len(column) for column in columns if isinstance(column, list)), default=1)
    return [[column[row] if isinstance(column, list) else column for column in columns] for row in range(length)]


def run(seed):
    world = World(seed)
    chance, calls = world.random, []
    for _ in range(200):
        event = chance.random()
        if event < 0.1:
            outputs = chance.sample(list(world.graphs["top"]), chance.randint(1, 2))
            a, b = chance.randrange(4), chance.randrange(2)
            calls.append((Call(world.top, outputs, a=a, b=b), world.expected("top", a, b, outputs)))
        elif event < 0.12 and calls:
            chance.choice(calls)[0].job.cancel(CANCELLED)
        else:
            world.work(may_fail=True)
    while world.work(may_fail=False):
        pass

    endings = Counter()
    for call, expected in calls:
        failure = call.failure  # it has ended, and `Call` refuses a second ending
        assert call.streamed == (expected[: len(call.streamed)] if failure else expected), f"seed {seed}"
        assert not call.job.children
        endings[failure.code.name if failure else "OK"] += 1
    assert {served.holds for served in world.repo.served.values()} == {0}, f"seed {seed}"
    statistics = world.top.statistics
    failures = sum(each.count for each in statistics.failures.values())
    assert (statistics.successes, failures + statistics.refusals) == (endings["OK"], len(calls) - endings["OK"])
    return endings


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_every_request_ends_exactly_once(first_seed):
    endings = sum(map(run, range(first_seed, first_seed + 50)), Counter())
    assert set(endings) == {"OK", "CANCELLED", "INTERNAL", "UNAVAILABLE"}
    assert endings.most_common(1)[0][0] == "OK"
