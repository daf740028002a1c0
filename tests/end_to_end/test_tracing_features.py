"""Traces and access lines of requests that take an unusual way: a stream, the cache, a replay, another gateway."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as grpcclient

from tests.end_to_end.probes import DECOUPLED, Probes, ask, grpc_inputs
from tests.end_to_end.test_tracing import RAN, assert_consistent, entries, new_trace, outline, trace_config
from tests.support.server import wait_until
from tests.support.tracing import Sink

KEY = "a-key-that-only-the-tests-know"


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    probes = Probes(tmp_path_factory.mktemp("probes"))
    probes.add("streamer", DECOUPLED, source="streamer").add("cached", "response_cache { enable: true }")
    (probes.add("replayed").repository / "replayed/trimaran.yaml").write_text("replay: true")
    return probes


@pytest.fixture(scope="module")
def sink():
    with Sink() as sink:
        yield sink


@pytest.fixture(scope="module")
def server(probes, sink, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(f"keys: [{{name: shop, tenant: acme, key: {KEY}, roles: [infer]}}]")
    flags = trace_config("mode=opentelemetry", f"opentelemetry,url={sink.url}", "opentelemetry,bsp_schedule_delay=20")
    flags += ["--cache-config=local,size=100000", f"--api-keys-file={keys}", "--log-format=json", "--access-log=true"]
    with probes.server(*flags) as server:
        yield server


def traced(server, sink, model, text="hello"):
    """The spans of one request, on a stream that is read to its end."""
    trace_id, headers = new_trace()
    errors = []
    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(
            lambda result, error: errors.append(error), headers=headers | {"authorization": f"Bearer {KEY}"}
        )
        client.async_stream_infer(model, grpc_inputs(text))
        client.stop_stream()
    assert set(errors) == {None}
    spans = wait_until(lambda: sink.trace(trace_id))
    assert_consistent(spans)
    assert not any(span.error for span in spans)
    return spans


def test_a_stream_of_responses_is_one_trace_and_its_line_names_the_tenant(server, sink):
    spans = traced(server, sink, "streamer")
    assert outline(spans) == {"InferRequest": {"streamer": RAN}}
    assert wait_until(lambda: entries(server, logger="access", tenant="acme", trace_id=spans[0].trace_id))
    assert KEY not in server.log


def test_an_answer_from_the_cache_computes_nothing(server, sink):
    miss, hit = (outline(traced(server, sink, "cached")) for _ in range(2))
    assert (miss, hit) == ({"InferRequest": {"cached": RAN}}, {"InferRequest": {"cached": {}}})


def test_a_replayed_request_has_one_trace(server, sink, probes):
    with ThreadPoolExecutor(1) as threads, probes.gate("held").closed() as gate:
        tracing = threads.submit(traced, server, sink, "replayed", "held")
        os.kill(wait_until(lambda: gate.visitors)[0], signal.SIGKILL)
        wait_until(lambda: len(gate.visitors) == 2)
    assert [span.name for span in tracing.result()] == ["InferRequest", "replayed", "compute"]


def test_each_gateway_writes_a_file_of_its_own(probes, tmp_path):
    flags = trace_config("rate=1", f"triton,file={tmp_path}/t")
    sent = 0
    with probes.server(*flags, "--gateways=2", "--model-control-mode=explicit", "--load-model=replayed") as server:

        def both_have_written():
            nonlocal sent
            ask(server, "replayed")
            sent += 1
            return len(list(tmp_path.iterdir())) == 2

        wait_until(both_have_written)
    records = [record for name in ("t", "t.gateway1") for record in json.loads((tmp_path / name).read_text())]
    assert sum("model_name" in record for record in records) == sent
