"""Stateful models on a real server, through Triton's clients."""

import json
import os
import queue
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from onnx import TensorProto
from onnx.numpy_helper import from_array
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.backends.onnx_models import node, save, tensor
from tests.scheduler import made_up
from tests.support.metrics_page import MetricsPage
from tests.support.server import HOST, TIMEOUT_S, Server, is_gone, wait_until

HERE = Path(__file__).parent
NO_START = "must specify the START flag"
X = 'max_batch_size: 4 input { name: "X" data_type: TYPE_INT32 dims: 1 }'
SUM = 'output { name: "SUM" data_type: TYPE_INT32 dims: -1 }'
PID = 'output { name: "PID" data_type: TYPE_INT32 dims: 1 }'
START = 'control_input { name: "START" control { kind: CONTROL_SEQUENCE_START bool_false_true: [false, true] } }'
READY = 'control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }'
DECOUPLED = "model_transaction_policy { decoupled: true }"


def state(more=""):
    return f'state {{ input_name: "IN" output_name: "OUT" data_type: TYPE_INT32 dims: -1 {more} }}'


def initial(source):
    return f'initial_state {{ name: "first" data_type: TYPE_INT32 dims: 2 {source} }}'


def write_config(folder, sequences, more, instances=1):
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: 600000000 {sequences} }}"
    group = f"instance_group {{ count: {instances} kind: KIND_CPU }}"
    (folder / "config.pbtxt").write_text(f"{X} {SUM} {batching} {group} {more}")


def add_python(repository, name, sequences="", source="summer", more=PID, instances=1):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "stateful" / f"{source}.py", repository / name / "1" / "model.py")
    write_config(repository / name, f"{START} {READY} {sequences}", f'backend: "python" {more}', instances)


def add_onnx(repository, name, sequences):
    """Its state, and its SUM, is every X so far."""
    nodes = [node("Concat", "IN X", "OUT", axis=1), node("Identity", "OUT", "SUM")]
    x, state_in, state_out, total = (
        tensor(each, ["batch", width], TensorProto.INT32)
        for each, width in (("X", 1), ("IN", "before"), ("OUT", "after"), ("SUM", "after"))
    )
    save(repository / name, nodes, [x, state_in], [state_out, total])
    write_config(repository / name, sequences, 'backend: "onnxruntime"')


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository, "--model-control-mode=explicit") as server:
        yield server


@pytest.fixture
def load(server):
    loaded = set()

    def load(model):
        server.json(f"/v2/repository/models/{model}/load", {})
        loaded.add(model)

    yield load
    for model in loaded:
        server.json(f"/v2/repository/models/{model}/unload", {})
    assert "Traceback" not in server.log


def infer(server, model, sequence_id, x, flags="", api=grpcclient, name="X", dtype=np.int32):
    """Each on a connection of its own. Returns every output's first row."""
    inputs = [api.InferInput(name, [1, 1], np_to_triton_dtype(dtype))]
    inputs[0].set_data_from_numpy(np.array([[x]], dtype))
    with api.InferenceServerClient(server.grpc_url if api is grpcclient else server.http_url) as client:
        result = client.infer(
            model, inputs, sequence_id=sequence_id, sequence_start="start" in flags, sequence_end="end" in flags
        )
    found = {output: result.as_numpy(output) for output in ("SUM", "PID", "OUT", "MEAN", "NEW_TOTALS")}
    return {output: array[0].tolist() for output, array in found.items() if array is not None}


def test_chunks_of_unequal_length_reach_an_ensembles_stateful_step_in_order(server, repository, load):
    tensors = 'max_batch_size: 4 input { name: "X" data_type: TYPE_INT32 dims: -1 } ' + SUM
    x, first = (tensor(name, ["batch", width], TensorProto.INT32) for name, width in (("X", "length"), ("SUM", 1)))
    save(repository / "label", [node("ReduceMax", "X AXES", "SUM")], [x], [first], [from_array(np.array([1]), "AXES")])
    batching = "dynamic_batching { max_queue_delay_microseconds: 100000 }"
    (repository / "label/config.pbtxt").write_text(f"{tensors.replace(SUM, SUM.replace('-1', '1'))} {batching}")
    add_onnx(repository, "history", "direct {} " + state(initial("zero_data: true")))
    (repository / "chunks/1").mkdir(parents=True)
    steps = made_up.step("label", "X=X", "SUM=L") + made_up.step("history", "X=L", "SUM=SUM")
    (repository / "chunks/config.pbtxt").write_text(f'platform: "ensemble" {tensors} ensemble_scheduling {{{steps}}}')
    load("chunks")

    results = queue.Queue()
    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("SUM")[0, 2:].tolist()))
        for number, length in enumerate([4, 4, 3, 4, 3, 4, 2], 1):
            chunk = grpcclient.InferInput("X", [1, length], "INT32")
            chunk.set_data_from_numpy(np.full((1, length), number, np.int32))
            client.async_stream_infer(
                "chunks", [chunk], sequence_id=1, sequence_start=number == 1, sequence_end=number == 7
            )
        assert [results.get(timeout=TIMEOUT_S) for _ in range(7)][-1] == [1, 2, 3, 4, 5, 6, 7]


def worker_of(answer):
    return psutil.Process(answer["PID"][0])


@pytest.mark.parametrize(("api", "sequence_id"), [(httpclient, 2**63 - 1), (grpcclient, "séance")])
def test_the_example(server, repository, load, api, sequence_id):
    shutil.copytree(HERE.parents[1] / "model_repository/running_mean", repository / "running_mean", dirs_exist_ok=True)
    load("running_mean")
    answers = [
        infer(server, "running_mean", sequence_id, value, flags, api, "VALUE", np.float32)
        for value, flags in ((2, "start"), (4, ""), (9, "end"), (1, "start"))
    ]
    assert answers == [{"MEAN": [mean]} for mean in (2, 3, 5, 1)]
    assert MetricsPage(server.metrics()).value("trimaran_open_sequences", model="running_mean") == 1


@pytest.mark.parametrize(
    ("model", "sequences", "first"),
    [
        ("unset", "direct {} " + state(), [0]),
        ("zeros", "oldest { max_candidate_sequences: 5 } " + state(initial("zero_data: true")), [0, 0]),
        ("from_file", "direct {} " + state(initial('data_file: "start"')), [8, 9]),
        ("in_place", "direct {} " + state("use_same_buffer_for_input_output: true"), [0]),
    ],
)
def test_onnx_states_that_grow_stay_apart_with_more_sequences_than_slots(
    server, repository, load, model, sequences, first
):
    def converse(sequence_id):
        sent = []
        for step in range(6):
            sent.append(100 * sequence_id + step)
            flags = {0: "start", 5: "end"}.get(step, "")
            assert infer(server, model, sequence_id, sent[-1], flags) == {"SUM": first + sent}

    add_onnx(repository, model, sequences)
    (repository / model / "initial_state").mkdir()
    np.array([8, 9, 10], np.int32).tofile(repository / model / "initial_state/start")
    load(model)
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(converse, range(1, 13)))


@pytest.fixture
def second_gateway(server, tmp_path):
    """Another gateway process for the same scheduler, with only an HTTP port."""
    *command, options_file = server.service("gateway").cmdline()
    options = json.loads(Path(options_file).read_text()) | {"grpc_listener": None, "metrics_listener": None}
    options["scheduler_in_gateway"] = False
    with socket.create_server((HOST, 0)) as listening:
        port = listening.getsockname()[1]
        options["http_listener"] = {"address": HOST, "port": port, "descriptor": listening.fileno()}
        (tmp_path / "options.json").write_text(json.dumps(options))
        process = subprocess.Popen([*command, tmp_path / "options.json"], pass_fds=[listening.fileno()])
    with process:
        yield SimpleNamespace(http_url=f"{HOST}:{port}", port=port, process=process)
        process.kill()


def test_a_sequence_may_come_through_any_gateway_and_outlives_one(server, repository, load, second_gateway):
    add_python(repository, "shared", instances=2)
    load("shared")
    wait_until(lambda: server.http("/v2/models/shared/ready", port=second_gateway.port)[0] == 200)
    infer(second_gateway, "shared", 1, 1, "start", httpclient)
    infer(server, "shared", 2, 100, "start")
    assert infer(server, "shared", 1, 2)["SUM"] == [3]
    assert infer(second_gateway, "shared", 2, 200, "end", httpclient)["SUM"] == [300]
    assert infer(second_gateway, "shared", 1, 3, api=httpclient)["SUM"] == [6]
    second_gateway.process.kill()
    second_gateway.process.wait()
    assert infer(server, "shared", 1, 4, "end")["SUM"] == [10]


def test_held_state_outlives_its_worker(server, repository, load):
    add_python(repository, "held", state())
    load("held")
    first = infer(server, "held", 1, 5, "start")
    with pytest.raises(InferenceServerException, match="died while it ran the request"):
        infer(server, "held", 1, -1)
    second = infer(server, "held", 1, 2)
    assert second["SUM"] == [7] and second["PID"] != first["PID"]


@pytest.mark.parametrize(
    ("model", "sequences"), [("own_memory", ""), ("same_buffer", state("use_same_buffer_for_input_output: true"))]
)
def test_any_other_sequence_is_told_that_its_worker_died(server, repository, load, model, sequences):
    add_python(repository, model, sequences, instances=2)
    load(model)
    worker = worker_of(infer(server, model, 1, 5, "start"))
    infer(server, model, 2, 10, "start")
    worker.kill()
    wait_until(lambda: MetricsPage(server.metrics()).value("trimaran_open_sequences", model=model) == 1)
    with pytest.raises(InferenceServerException, match=f"{NO_START}.* model instance '{model}_0_.' died"):
        infer(server, model, 1, 1)
    assert infer(server, model, 2, 1, "end")["SUM"] == [11]
    assert infer(server, model, 1, 1, "start end")["SUM"] == [1]


@pytest.mark.parametrize("change", ["file", "version"])
def test_a_reload_lets_an_open_sequence_finish_where_it_began(server, repository, load, change):
    model = f"new_{change}"
    add_python(repository, model)
    load(model)
    old = worker_of(infer(server, model, 1, 5, "start"))
    if change == "version":
        shutil.copytree(repository / model / "1", repository / model / "2")
    else:
        (repository / model / "1" / "notes.txt").touch()
    load(model)
    assert worker_of(infer(server, model, 2, 1, "start")) != old
    assert infer(server, model, 1, 2, "end") == {"SUM": [7], "PID": [old.pid]}
    wait_until(lambda: is_gone(old))
    assert infer(server, model, 2, 1, "end")["SUM"] == [2]


def test_an_instance_that_is_scaled_away_finishes_its_sequences(server, repository, load):
    add_python(repository, "shrinking", instances=2)
    load("shrinking")
    workers = [worker_of(infer(server, "shrinking", number, number, "start")) for number in (1, 2)]
    add_python(repository, "shrinking", instances=1)
    load("shrinking")
    for number, worker in enumerate(workers, 1):
        assert infer(server, "shrinking", number, 10, "end") == {"SUM": [10 + number], "PID": [worker.pid]}
    wait_until(lambda: any(map(is_gone, workers)))
    assert worker_of(infer(server, "shrinking", 3, 1, "start end")) in workers


def test_unloading_does_not_wait_for_an_idle_sequence(server, repository, load):
    add_python(repository, "unloaded")
    load("unloaded")
    worker = worker_of(infer(server, "unloaded", 1, 1, "start"))
    server.json("/v2/repository/models/unloaded/unload", {})
    wait_until(lambda: is_gone(worker))


@contextmanager
def counting(server, up_to):
    """Yields a function that waits for the next report. Leaving cancels the request."""
    arrivals = queue.Queue()

    def next_report():
        result, error = arrivals.get(timeout=TIMEOUT_S)
        assert not error
        return result.as_numpy("SUM")[0].tolist()

    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        x = grpcclient.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.array([[up_to]], np.int32))
        client.async_stream_infer("counter", [x])
        try:
            yield next_report
        finally:
            client.stop_stream(cancel_requests=True)


def test_iterative_requests_join_a_running_batch_and_a_cancelled_one_is_cleaned_up(server, repository, load):
    def count_to_three():
        with counting(server, 3) as next_report:
            return [next_report() for _ in range(3)]

    add_python(repository, "counter", "iterative_sequence: true", source="counter", more=DECOUPLED)
    load("counter")
    with counting(server, 2**31 - 1) as next_report:
        assert next_report() == [1, 1, 1]
        assert [report[:2] for report in count_to_three()] == [[1, 2], [2, 2], [3, 2]]
        assert [next_report()[0] for _ in range(100)] == list(range(2, 102))
    wait_until(lambda: MetricsPage(server.metrics()).value("trimaran_open_sequences", model="counter") == 0)
    assert count_to_three() == [[1, 1, 1], [2, 1, 1], [3, 1, 1]]


def test_a_cancelled_iterative_request_ends_though_its_model_takes_no_notice(server, repository, load):
    add_python(repository, "counter", "iterative_sequence: true", source="counter", more=DECOUPLED)
    load("counter")
    with counting(server, 0) as next_report:
        next_report()
    wait_until(lambda: MetricsPage(server.metrics()).value("trimaran_open_sequences", model="counter") == 0)


def test_shutdown_waits_for_an_open_sequence_and_starts_no_other(tmp_path):
    def refuses_new_sequences():
        with suppress(InferenceServerException):
            return not infer(server, "summer", 2, 1, "start end")
        return True

    add_python(tmp_path, "summer")
    with Server(tmp_path, "--exit-timeout-secs=600") as server:
        infer(server, "summer", 1, 5, "start")
        os.kill(server.process.pid, signal.SIGTERM)
        wait_until(refuses_new_sequences)
        assert infer(server, "summer", 1, 2, api=httpclient)["SUM"] == [7]
        assert infer(server, "summer", 1, 3, "end")["SUM"] == [10]
        assert server.process.wait(TIMEOUT_S) == 0


def test_a_state_too_large_to_hold_fails_its_own_load_and_no_other_sequence(server, repository, load):
    add_python(repository, "bystander", state())
    add_python(repository, "vast", state().replace("-1", "[1000000, 1000000000]"))
    load("bystander")
    infer(server, "bystander", 1, 5, "start")
    status, answer = server.http("/v2/repository/models/vast/load", {})
    assert status == 400 and b"state 'IN'" in answer
    assert infer(server, "bystander", 1, 2, "end")["SUM"] == [7]
