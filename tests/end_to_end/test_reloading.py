"""Models are loaded, changed and scaled while the server is in use."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.end_to_end.probes import EXPLICIT, Probes, ask, ask_grpc, post
from tests.support.server import TIMEOUT_S, is_gone, wait_until


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    return Probes(tmp_path_factory.mktemp("reloading")).add("bystander")


@pytest.fixture(scope="module")
def server(probes):
    with probes.server(*EXPLICIT) as server:
        yield server


def load(server, model):
    server.json(f"/v2/repository/models/{model}/load", {})


def edition(name):
    return f'parameters {{ key: "edition" value {{ string_value: "{name}" }} }}'


@contextmanager
def traffic(server, *models):
    """Yields a growing list of reports for each client. A failed request fails the test."""
    done = threading.Event()

    def keep_asking(call, model, reports):
        while not done.wait(0.001):
            reports.append(call(server, model))

    clients = [(call, model, []) for call in (ask, ask_grpc) for model in models]
    with ThreadPoolExecutor(len(clients)) as threads:
        futures = [threads.submit(keep_asking, *client) for client in clients]
        try:
            wait_until(lambda: all(reports for *_, reports in clients))
            yield [reports for *_, reports in clients]
        finally:
            done.set()
            for future in futures:
                future.result()


def busy_workers(server, probes, model, count):
    """The process ids behind as many requests as there are instances, all running at once."""
    with ThreadPoolExecutor(count) as threads, probes.gate("held").closed() as gate:
        for _ in range(count):
            threads.submit(ask, server, model, "held")
        wait_until(lambda: len(gate.visitors) == count)
        return set(gate.visitors)


def test_a_reload_under_traffic_loses_no_request(server, probes):
    probes.add("edited", edition("1")).add_ensemble("pipeline", "edited")
    load(server, "pipeline")
    with traffic(server, "edited", "pipeline") as clients:
        for name in "234":
            old_worker = psutil.Process(ask(server, "edited")["pid"])
            probes.add("edited", edition(name))
            load(server, "pipeline" if name == "3" else "edited")
            assert ask(server, "edited")["edition"] == ask(server, "pipeline")["edition"] == name
            wait_until(lambda name=name: all(reports[-1]["edition"] == name for reports in clients))
            wait_until(lambda old_worker=old_worker: is_gone(old_worker))
            assert old_worker.pid in probes.gate("finalize-edited").visitors
    for reports in clients:
        editions = [report["edition"] for report in reports]
        assert editions == sorted(editions)


def test_a_running_request_finishes_on_the_old_model(server, probes):
    probes.add("slow", edition("old"))
    load(server, "slow")
    with ThreadPoolExecutor() as threads:
        with probes.gate("held").closed() as gate:
            running = threads.submit(ask, server, "slow", "held")
            wait_until(lambda: gate.visitors)
            probes.add("slow", edition("new"))
            load(server, "slow")
            assert ask(server, "slow")["edition"] == "new"
            assert probes.gate("finalize-slow").visitors == []
        assert running.result(TIMEOUT_S)["edition"] == "old"


def test_a_failed_reload_leaves_the_model_serving(server, probes):
    probes.add("spoilt")
    load(server, "spoilt")
    before = ask(server, "spoilt")
    (probes.repository / "spoilt/1/model.py").write_text("raise ValueError('a typo')")
    status, body = server.http("/v2/repository/models/spoilt/load", {})
    assert status == 400, body
    assert b"a typo" in body
    assert ask(server, "spoilt") == before


def test_a_load_does_not_stall_other_models_or_other_loads(server, probes):
    probes.add("heavy").add("light")
    with ThreadPoolExecutor() as threads:
        with probes.gate("initialize-heavy").closed() as gate:
            loading = threads.submit(load, server, "heavy")
            wait_until(lambda: gate.visitors)
            assert ask(server, "bystander") == ask_grpc(server, "bystander")
            load(server, "light")
            states = {entry["name"]: entry.get("state") for entry in server.json("/v2/repository/index", {})}
            assert (states["heavy"], states["light"]) == ("LOADING", "READY")
            assert post(server, "heavy")[0] != 200
        loading.result(TIMEOUT_S)
    assert [ask(server, "heavy")["pid"]] == gate.visitors


def test_a_changed_instance_group_alone_keeps_the_workers(server, probes):
    probes.add("scaled")
    load(server, "scaled")
    [first] = busy_workers(server, probes, "scaled", 1)

    probes.add("scaled", instances=3)
    load(server, "scaled")
    added = busy_workers(server, probes, "scaled", 3) - {first}
    assert len(added) == 2

    with traffic(server, "scaled"):
        probes.add("scaled")
        load(server, "scaled")
        wait_until(lambda: set(probes.gate("finalize-scaled").visitors) == added)
    assert ask(server, "scaled")["pid"] == first
    assert len(probes.gate("initialize-scaled").visitors) == 3
