import asyncio
import subprocess
import sys

import numpy as np
import pytest

from tests.scheduler.made_up import Call, Repository, step, tensors, values
from tests.support.metrics_page import MetricsPage
from trimaran.model.errors import CANCELLED, Code
from trimaran.model.options import ServerOptions
from trimaran.model.request import Request, Response
from trimaran.model.tensor import BULK_BYTES, Tensor, from_array, to_array
from trimaran.scheduler.cache.entries import key_of
from trimaran.scheduler.cache.response_cache import ResponseCache, open_cache
from trimaran.scheduler.cache.store import LocalStore
from trimaran.scheduler.metrics.usage import Usage
from trimaran.scheduler.reports.metrics_page import render_metrics

CACHED = "response_cache { enable: true }"
OPTIONS = ServerOptions()


class SlowStore(LocalStore):
    """Answers look-ups when the test says."""

    def __init__(self):
        super().__init__(10**6)
        self.waiting = []

    def get(self, key, on_entry):
        self.waiting.append((key, on_entry))

    def answer(self):
        super().get(*self.waiting.pop(0))


def server(store, options=OPTIONS):
    return Repository(ResponseCache(store, options))


@pytest.fixture
def repo():
    return server(LocalStore(10**6))


def times(repo, factor, name="model", config=CACHED, **options):
    model = repo.model(name, config=config, digest=f"times {factor}", **options)
    model.at_once = lambda x: {"y": x * factor}
    return model


def around(repo, name, member, config=CACHED):
    return repo.ensemble(name, "x", "y", step(member, "x=x", "y=y"), config=config)


def test_a_repeat_is_answered_without_the_model_and_counted_as_a_hit(repo):
    model = times(repo, 2)
    assert [Call(model, x=x).result["y"] for x in (1, 2, 1, 1)] == [2, 4, 2, 2]
    statistics = model.statistics
    assert (len(model.requests), model.holds) == (2, 0)
    assert (statistics.cache_hits.count, statistics.cache_misses.count) == (2, 2)
    assert (statistics.successes, statistics.rows) == (4, 2)


def test_a_model_that_does_not_ask_never_meets_the_cache(repo):
    model = times(repo, 2, config="")
    Call(model, x=1), Call(model, x=1)
    assert (len(model.requests), repo.cache.misses, len(repo.cache.store)) == (2, 0, 0)


def test_models_do_not_share_answers(repo):
    one, other = times(repo, 2, "one"), times(repo, 2, "other")
    Call(one, x=1), Call(other, x=1)
    assert len(other.requests) == 1


def test_keys_differ_with_everything_that_can_change_an_answer():
    def request(*inputs, outputs=(), **fields):
        return Request([Tensor(*each) for each in inputs], list(outputs), **fields)

    a = ("a", "INT8", (2,), b"12")
    requests = [
        request(a),
        request(("b", "INT8", (2,), b"12")),
        request(("a", "UINT8", (2,), b"12")),
        request(("a", "INT8", (1, 2), b"12")),
        request(("a", "INT8", (2,), b"21")),
        request(a, ("b", "INT8", (0,), b"")),
        request(("a", "BYTES", (1,), b"1"), ("b", "BYTES", (1,), b"23")),
        request(("a", "BYTES", (1,), b"12"), ("b", "BYTES", (1,), b"3")),
        request(a, outputs=["y"]),
        request(a, outputs=["y", "z"]),
        *(request(a, parameters={"p": value}) for value in (1, 1.0, True, "1")),
    ]
    assert len({key_of(scope, each, "xyz") for each in requests for scope in (b"one", b"other")}) == 2 * len(requests)


def test_keys_ignore_order_and_what_the_answer_cannot_depend_on():
    plain = Request(tensors(a=1, b=2), ["y", "z"], parameters={"p": 1, "q": 2})
    other = Request(tensors(b=2, a=1), ["z", "y"], 5, id="mine", parameters={"q": 2, "p": 1}, priority=1, timeout_us=9)
    assert key_of(b"", plain, "xyz") == key_of(b"", other, "xyz")
    assert key_of(b"", Request([], []), "yz") == key_of(b"", Request([], ["z", "y"]), "yz")


@pytest.mark.parametrize("elements", [0, 1, BULK_BYTES // 4 - 1, BULK_BYTES // 4])
def test_a_hit_is_the_first_response_whatever_its_readers_do_to_it(repo, elements):
    model, numbers = repo.model("model", config=CACHED), list(range(elements))
    first = Call(model, x=numbers)
    words = from_array("words", np.array([b"\0\xff", b""], object))
    model.end(Response(0, [*tensors(y=numbers), words], parameters={"p": 1.5}))
    expected = first.result
    for call in (first, Call(model, x=numbers), Call(model, x=numbers)):
        (response,) = call.responses
        assert (values(response.outputs), response.parameters) == (expected, {"p": 1.5})
        assert isinstance(response.outputs[0].data, bytes) == (elements * 4 < BULK_BYTES)
        to_array(response.outputs[0])[:] = -1
        response.outputs[0].name = response.parameters["p"] = "changed"
    assert len(model.requests) == 1


def test_a_hit_is_reshaped_once(repo):
    output = 'output { name: "y" data_type: TYPE_INT32 dims: [-1, 1] reshape { shape: [1, -1] } }'
    model = repo.model("model", outputs="", config=f"{output} {CACHED}")
    model.at_once = lambda x: {"y": [[1, 2]]}
    assert [Call(model, x=1).result for _ in range(2)] == [{"y": [[1], [2]]}] * 2


@pytest.mark.parametrize("ending", ["raises", "is cancelled", "is refused"])
def test_only_a_success_is_kept(repo, ending):
    model = repo.model("model", config=CACHED)
    model.room = int(ending != "is refused")
    call = Call(model, x=1)
    if ending == "raises":
        model.raises("it broke")
    elif ending == "is cancelled":
        model.begin().cancel(CANCELLED)
        model.answer(y=-1)  # a model that stops early may say anything
    assert call.failure
    assert (len(repo.cache.store), model.statistics.cache_misses.count, model.holds) == (0, 1, 0)


def test_a_sequence_passes_by_the_cache(repo):
    model = times(repo, 2, config="")
    whole = around(repo, "whole", "model")
    Call(whole, x=1), Call(whole, x=1, sequence_id=1), Call(whole, x=1, sequence_id=1)
    assert len(model.requests) == 3


def test_an_ensemble_and_its_steps_have_caches_of_their_own(repo):
    model = times(repo, 2)
    whole = around(repo, "whole", "model")
    assert [Call(each, x=1).result for each in (model, whole, whole)] == [{"y": 2}] * 3
    assert [each.statistics.cache_hits.count for each in (model, whole)] == [1, 1]
    assert len(model.requests) == 1


@pytest.mark.parametrize("junk", [b"", b"\xc1", b"\x93\x01\x02\x03", b"\x93\x91\x94\xa1\xff"])
def test_an_entry_that_makes_no_sense_is_a_miss(repo, junk):
    repo.cache.store.get = lambda key, on_entry: on_entry(junk)
    assert Call(times(repo, 2), x=1).result == {"y": 2}


# Reloads


def test_a_reload_misses_unless_it_changed_nothing(repo):
    assert Call(times(repo, 2), x=1).result == {"y": 2}
    assert Call(times(repo, 3), x=1).result == {"y": 3}
    again = times(repo, 2)
    assert (Call(again, x=1).result, again.requests) == ({"y": 2}, [])


@pytest.mark.parametrize("version", [1, 2])
def test_an_ensemble_misses_after_a_step_at_any_depth_is_reloaded_or_gets_a_new_version(repo, version):
    times(repo, 2, config="")
    around(repo, "inner", "model", config="")
    outer = around(repo, "outer", "inner")
    assert Call(outer, x=1).result == {"y": 2}
    model = times(repo, 3, config="", version=version)
    assert [Call(outer, x=1).result for _ in range(2)] == [{"y": 3}] * 2
    assert len(model.requests) == 1


def test_an_ensemble_does_not_answer_for_a_step_that_was_unloaded(repo):
    times(repo, 2)
    whole = around(repo, "whole", "model")
    Call(whole, x=1)
    repo.unload("model")
    assert Call(whole, x=1).failure.code == Code.UNAVAILABLE


def test_loading_an_unrelated_model_costs_no_entries(repo):
    model = times(repo, 2, config="")
    whole = around(repo, "whole", "model")
    Call(whole, x=1)
    times(repo, 3, "unrelated")
    assert (Call(whole, x=1).result, len(model.requests)) == ({"y": 2}, 1)


def test_an_old_step_that_answers_after_its_reload_leaves_no_entry(repo):
    old = repo.model("model")
    whole = around(repo, "whole", "model")
    call = Call(whole, x=1)
    times(repo, 3)
    old.answer(y=2)
    assert (call.result, Call(whole, x=1).result) == ({"y": 2}, {"y": 3})


def calling(repo, name, callee):
    """A cached model whose code passes each request on."""
    model = repo.model(name, config=CACHED)

    def execute(x):
        repo.cache.callees.add(name, callee)
        return Call(repo.find(callee, -1), x=x).result

    model.at_once = execute
    return model


def test_a_model_misses_after_one_that_it_calls_is_reloaded(repo):
    times(repo, 2)
    caller = calling(repo, "caller", "model")
    assert [Call(caller, x=1).result for _ in range(2)] == [{"y": 2}] * 2
    times(repo, 3)
    assert (Call(caller, x=1).result, len(caller.requests)) == ({"y": 3}, 2)


def test_a_server_learns_of_such_calls_from_another_server_s_entries():
    store = LocalStore(10**6)
    one, other = server(store), server(store)
    times(one, 2), times(other, 2)
    Call(calling(one, "caller", "model"), x=1)
    caller, whole = calling(other, "caller", "model"), around(other, "whole", "caller")
    assert (Call(whole, x=1).result, caller.requests) == ({"y": 2}, [])
    times(other, 3)
    assert Call(whole, x=1).result == {"y": 3}


def test_servers_with_different_backend_options_share_nothing():
    store = LocalStore(10**6)
    Call(times(server(store), 2), x=1)
    model = times(server(store, ServerOptions(backend_options={"python": {"precision": "low"}})), 2)
    Call(model, x=1)
    assert len(model.requests) == 1


# A store that answers later


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_request_can_be_cancelled_during_its_look_up(is_stored):
    store = SlowStore()
    model = times(server(store), 2)
    if is_stored:
        Call(model, x=1)
        store.answer()
    call = Call(model, x=1)
    assert model.holds == 1  # so a draining revision waits for it
    call.job.cancel(CANCELLED)
    store.answer()
    assert (call.failure, model.holds, len(model.requests)) == (CANCELLED, 0, is_stored)


def test_after_a_late_miss_the_model_can_refuse_or_cancel():
    store = SlowStore()
    model = server(store).model("model", config=CACHED)
    model.room = 1
    queued, refused = Call(model, x=1), Call(model, x=2)
    store.answer(), store.answer()
    queued.job.cancel(CANCELLED)
    assert (queued.failure, refused.failure.code, model.jobs) == (CANCELLED, Code.UNAVAILABLE, [])


# The server


def test_the_gauges():
    repo = server(LocalStore(600))
    model = times(repo, 2)
    for x in (1, 2, 3, 3):
        Call(model, x=x)
    page = MetricsPage(asyncio.run(render_metrics([model], OPTIONS, repo.cache, Usage())))
    counts = {"lookups": 4, "hits": 1, "misses": 3, "entries": 2, "evictions": 1}
    assert {name: page.value(f"nv_cache_num_{name}") for name in counts} == counts
    assert 0.8 < page.value("nv_cache_util") < 1
    assert min(page.value(f"nv_cache_{name}_duration") for name in ("lookup", "insertion")) > 0
    assert MetricsPage(asyncio.run(render_metrics([model], OPTIONS, None, Usage()))).find("nv_cache_num_lookups") == []


@pytest.mark.parametrize("cache_options", [{}, {"local": {"size": "0"}}])
def test_no_size_means_no_cache(cache_options):
    assert open_cache(ServerOptions(cache_options=cache_options)) is None


@pytest.mark.slow
def test_the_scheduler_does_not_import_redis():
    code = "import sys, trimaran.scheduler.service; sys.exit('redis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
