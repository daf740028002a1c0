"""The rate limiter and passive instances on a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.probes import EXPLICIT, Probes, ask, ask_grpc
from tests.support.metrics_page import MetricsPage
from tests.support.server import TIMEOUT_S, wait_until


def add(probes, model, group, **options):
    probes.add(model, **options)
    config = probes.repository / model / "config.pbtxt"
    config.write_text(config.read_text().replace("kind: KIND_CPU", f"kind: KIND_CPU {group}"))


def needs(count):
    return f'rate_limiter {{ resources {{ name: "Memory" count: {count} }} }}'


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    probes = Probes(tmp_path_factory.mktemp("rate_limiter"))
    add(probes, "small", needs(1), instances=3)
    add(probes, "caller", needs(2), source="caller")
    return probes


@pytest.fixture(scope="module")
def server(probes):
    with probes.server(*EXPLICIT, "--rate-limit=execution_count", "--rate-limit-resource=MEMORY:2") as server:
        yield server


def pending(server, model):
    return MetricsPage(server.metrics()).value("nv_inference_pending_request_count", model=model)


def test_only_as_many_instances_run_as_there_are_resources_for(server, probes):
    with ThreadPoolExecutor() as threads:
        with probes.gate("held").closed() as gate:
            calls = [threads.submit(ask_grpc, server, "small", "held") for _ in range(3)]
            wait_until(lambda: len(gate.visitors) == 2 and pending(server, "small") == 1)
        assert [call.result(TIMEOUT_S)["text"] for call in calls] == ["held"] * 3


def test_a_model_that_holds_everything_can_call_another(server):
    assert ask(server, "caller", "exec small hi")["text"] == "hi"


def test_a_model_that_needs_more_than_there_is_does_not_load(server, probes):
    add(probes, "greedy", needs(3))
    status, body = server.http("/v2/repository/models/greedy/load", {})
    assert status == 400 and b"is limited to 2 which will prevent scheduling" in body


def test_a_passive_instance_is_loaded_and_gets_no_request(server, probes):
    add(probes, "half", "} instance_group { kind: KIND_CPU passive: true")
    server.json("/v2/repository/models/half/load", {})
    assert len(probes.gate("initialize-half").visitors) == 2
    with ThreadPoolExecutor() as threads:
        with probes.gate("held").closed() as gate:
            calls = [threads.submit(ask, server, "half", "held") for _ in range(2)]
            wait_until(lambda: gate.visitors and pending(server, "half") == 1)
        assert {call.result(TIMEOUT_S)["instance"] for call in calls} == {"half_0_0"}
