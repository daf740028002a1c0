"""Models change schedulers while clients call them."""

import queue
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from tests.end_to_end.probes import DECOUPLED, EXPLICIT, Probes, ask, ask_grpc, post, stream
from tests.end_to_end.test_sequences import add_python, infer, state
from tests.mesh.parts import Load, Mesh, frozen, make_certificate
from tests.support.server import TIMEOUT_S, wait_until

pytestmark = pytest.mark.slow

MODELS = {"probe", "outer", "caller", "streamer", "remembers", "carries"}
_sequence_ids = count(1)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Over TLS. Each test leaves it with one scheduler."""
    folder = tmp_path_factory.mktemp("mesh")
    probes = Probes(folder).add("probe").add_ensemble("outer", "probe").add("caller", source="caller")
    probes.add("streamer", DECOUPLED, source="streamer")
    add_python(probes.repository, "remembers", "direct {}")
    add_python(probes.repository, "carries", "oldest { max_candidate_sequences: 2 } " + state())
    certificate, key = make_certificate(folder, "mesh")
    tls = (f"--cluster-tls-cert={certificate}", f"--cluster-tls-key={key}")
    with Mesh(probes.repository, folder, *tls, *EXPLICIT, "--exit-timeout-secs=300", env=probes.env) as mesh:
        control, scheduler, *gateways = mesh.add("control", "scheduler", "gateway", "gateway")
        yield SimpleNamespace(add=mesh.add, control=control, scheduler=scheduler, gateways=gateways, gate=probes.gate)
        for part in (control, *gateways):
            assert "Traceback" not in part.log


def converse(gateways, model):
    """One sequence, through each gateway in turn."""
    sequence_id = next(_sequence_ids)
    for step in range(1, 9):
        answer = infer(gateways[step % 2], model, sequence_id, step, {1: "start", 8: "end"}.get(step, ""))
        assert answer["SUM"] == [sum(range(step + 1))]


def converse_without_waiting(gateway, model, steps=50):
    """One sequence whose requests are all under way at once, so that only their order makes the sums right."""
    sequence_id, answers = next(_sequence_ids), queue.Queue()
    with grpcclient.InferenceServerClient(gateway.grpc_url) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("SUM").item()))
        for step in range(1, steps + 1):
            inputs = [grpcclient.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.array([[step]], np.int32))]
            client.async_stream_infer(
                model, inputs, sequence_id=sequence_id, sequence_start=step == 1, sequence_end=step == steps
            )
        sums = [answers.get(timeout=TIMEOUT_S) for _ in range(steps)]
    assert sums == [step * (step + 1) // 2 for step in range(1, steps + 1)]


def mixed_load(gateways):
    first, second = gateways
    pid = ask(first, "probe")["pid"]

    def from_the_same_worker(report):
        assert report["pid"] == pid

    def streams():
        with stream(second, "streamer", "open") as next_report:
            assert [next_report()["text"], next_report()["text"]] == ["before open", "after open"]

    def is_ready():
        assert first.http("/v2/health/ready")[0] == 200

    return Load(
        lambda: from_the_same_worker(ask(first, "probe")),
        lambda: from_the_same_worker(ask_grpc(second, "outer")),
        lambda: from_the_same_worker(ask(second, "caller", "exec probe hello")),
        streams,
        is_ready,
        lambda: converse(gateways, "remembers"),
        lambda: converse_without_waiting(first, "remembers"),
        # More than it has slots for, so that some are in the backlog.
        *[lambda: converse(gateways, "carries")] * 3,
    )


def add_scheduler(running):
    [new] = running.add("scheduler")
    wait_until(lambda: len(new.models) == len(running.scheduler.models) == len(MODELS) // 2)
    return new


def retire(running, successor):
    old, running.scheduler = running.scheduler, successor
    old.terminate()
    assert old.process.wait(TIMEOUT_S) == 0
    assert "not handed over" not in old.log and "Traceback" not in old.log
    assert successor.models == MODELS


def test_a_management_call_answers_once_every_gateway_has_applied_it(running):
    first, second = running.gateways
    with ThreadPoolExecutor(1) as threads:
        with frozen(second.main):
            unloading = threads.submit(first.json, "/v2/repository/models/outer/unload", {})
            wait_until(lambda: post(first, "outer")[0] != 200)
            assert not unloading.done()
        unloading.result()
    assert post(second, "outer")[0] != 200
    first.json("/v2/repository/models/outer/load", {})
    assert post(second, "outer")[0] == 200
    assert "nv_inference" not in second.metrics()


def test_schedulers_come_and_go_under_load_and_no_request_fails(running):
    with mixed_load(running.gateways) as load:
        for _ in range(2):
            load.goes_on()
            new = add_scheduler(running)
            assert ("outer" in new.models) == ("probe" in new.models)
            load.goes_on()
            retire(running, new)
        load.goes_on()


def test_a_hand_over_waits_for_a_control_that_restarts(running):
    new = add_scheduler(running)
    with mixed_load(running.gateways) as load:
        load.goes_on()
        control = running.control.main
        with frozen(control):
            running.scheduler.terminate()
            load.goes_on()
            assert running.scheduler.process.poll() is None
            control.kill()
        retire(running, new)
        load.goes_on()


def test_a_move_lets_running_requests_end_and_keeps_queued_ones_and_idle_sequences(running):
    gateway, sequence_id = running.gateways[0], next(_sequence_ids)
    new = add_scheduler(running)
    if "probe" in new.models:
        running.scheduler, new = new, running.scheduler
    for model in ("remembers", "carries"):
        infer(gateway, model, sequence_id, 5, "start")
    with ThreadPoolExecutor(4) as threads, stream(gateway, "streamer", "slow") as _:
        with running.gate("held").closed() as gate:
            answers = [threads.submit(ask, gateway, "probe", "held") for _ in range(4)]
            wait_until(
                lambda: (
                    gate.visitors
                    and 'pending_request_count{model="probe",version="1"} 3' in running.scheduler.metrics()
                )
            )
            running.scheduler.terminate()
            # The third has been sent ahead, and runs before its worker moves.
            wait_until(lambda: 'pending_request_count{model="probe",version="1"} 2' in new.metrics())
        assert [answer.result()["text"] for answer in answers] == ["held"] * 4
    retire(running, new)
    for model in ("remembers", "carries"):
        assert infer(gateway, model, sequence_id, 2, "end")["SUM"] == [7]


def test_the_workers_of_a_dead_scheduler_find_one_that_is_younger_than_they_are(running):
    gateway = running.gateways[0]
    new = add_scheduler(running)
    if "probe" in new.models:
        running.scheduler, new = new, running.scheduler
    pid = ask(gateway, "probe")["pid"]
    with ThreadPoolExecutor(1) as threads, running.gate("held").closed() as gate:
        held = threads.submit(post, gateway, "probe", "held")
        wait_until(lambda: gate.visitors)
        running.scheduler.kill()
        running.scheduler = new
        status, message = held.result()
    assert (status, "the scheduler stopped while it held the request" in message) == (503, True)
    assert ask(gateway, "probe")["pid"] == pid  # it waits for the move
    wait_until(lambda: new.models == MODELS)


def test_a_frozen_scheduler_loses_its_models_and_gets_a_share_when_it_thaws(running):
    gateway = running.gateways[0]
    new = add_scheduler(running)
    if "probe" in new.models:
        running.scheduler, new = new, running.scheduler
    pid = ask(gateway, "probe")["pid"]
    with frozen(running.scheduler.main):
        assert post(gateway, "probe")[0] == 503
        assert ask(gateway, "probe")["pid"] == pid
    wait_until(lambda: len(new.models) == len(running.scheduler.models) == len(MODELS) // 2)
    retire(running, new)
    assert ask(gateway, "probe")["pid"] == pid
