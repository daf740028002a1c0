"""Replay, hung and frozen processes, and a full disk, on real servers."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.end_to_end.probes import EXPLICIT, Probes, ask, ask_grpc, post
from tests.support.server import APART, TIMEOUT_S, TRIMARAN, Server, is_gone, wait_until

THREE_AT_ONCE = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    probes = Probes(tmp_path_factory.mktemp("faults"))
    for name, config, settings in (
        ("replayed", "", "replay: true"),
        ("batched", THREE_AT_ONCE, "replay: true"),
        ("once", "", ""),
        ("hasty", "", "execution_timeout_ms: 3000"),
    ):
        probes.add(name, config, source="fragile")
        (probes.repository / name / "trimaran.yaml").write_text(settings)
    return probes.add_ensemble("pipeline", "replayed")


@pytest.fixture(scope="module")
def server(probes):
    with probes.server(*EXPLICIT, APART, "--log-file=/dev/full") as server:
        yield server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def post_row(server, text):
    tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": [text]}
    status, body = server.http("/v2/models/batched/infer", {"inputs": [tensor]})
    answer = json.loads(body)
    return status, json.loads(answer["outputs"][0]["data"][0])["batch"] if status == 200 else answer["error"]


@pytest.mark.parametrize(("poison", "error"), [("raise", "as you asked"), ("segfault", "two workers died")])
def test_only_the_guilty_request_of_a_batch_fails(server, threads, poison, error):
    first, (status, message), last = threads.map(lambda text: post_row(server, text), ["a", poison, "b"])
    assert (first, last) == ((200, ["a"]), (200, ["b"]))
    assert (status, error in message) == (500, True)


def test_a_gateway_resends_what_a_dead_scheduler_held_if_it_may(server, probes, threads):
    with probes.gate("held").closed() as gate:
        direct = threads.submit(ask_grpc, server, "replayed", "held")
        once = threads.submit(post, server, "once", "held")
        wait_until(lambda: len(gate.visitors) == 2)
        through_ensemble = threads.submit(ask, server, "pipeline", "queued")
        wait_until(lambda: re.search(r'pending_request_count\{model="replayed".*\} 1', server.metrics()))
        server.service("scheduler").kill()
        status, message = once.result(TIMEOUT_S)
        assert (status, "the scheduler stopped" in message) == (503, True)
    assert (direct.result(TIMEOUT_S)["text"], through_ensemble.result(TIMEOUT_S)["text"]) == ("held", "queued")


def test_a_worker_that_hangs_with_the_gil_is_replaced_and_shows_where(server):
    worker = psutil.Process(ask(server, "hasty")["pid"])
    logged = len(server.log)
    _, message = post(server, "hasty", "hold the GIL")
    assert "ran for longer than 3000 ms" in message
    wait_until(lambda: is_gone(worker))
    assert ask(server, "hasty")["pid"] != worker.pid
    assert re.search(r'fragile\.py", line \d+ in execute', server.log[logged:])


def test_a_memory_error_fails_its_request_and_workers_are_the_kernels_first_choice(server):
    pid = ask(server, "once")["pid"]
    status, message = post(server, "once", "use up memory")
    assert (status, "MemoryError" in message) == (500, True)
    assert ask(server, "once")["pid"] == pid
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"


def test_whatever_is_frozen_is_replaced_but_not_a_worker_that_holds_the_gil(server, probes, threads):
    busy = psutil.Process(ask(server, "once")["pid"])
    holds = server.log.count("running hold the GIL")
    threads.submit(post, server, "once", "hold the GIL")
    wait_until(lambda: server.log.count("running hold the GIL") > holds)
    with probes.gate("frozen").closed() as gate:
        call = threads.submit(ask, server, "replayed", "frozen")
        worker = psutil.Process(wait_until(lambda: gate.visitors)[0])
        worker.suspend()
    assert call.result(TIMEOUT_S)["pid"] != worker.pid
    assert not is_gone(busy)
    busy.kill()

    services = [server.service(name) for name in ("gateway", "scheduler", "control")]
    for service in services:
        service.suspend()
    wait_until(lambda: all(map(is_gone, services)))
    wait_until(lambda: post(server, "replayed")[0] == 200)
    wait_until(lambda: server.http("/v2/repository/models/replayed/load", {})[0] == 200)


def test_a_full_disk_fails_only_what_needs_it_and_only_while_it_is_full(tmp_path):
    """The run folder, control's state and all output share one small file system, which only the server sees."""
    mount = "mount -t tmpfs -o size=4m none /mnt"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], check=False, capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    probes = Probes(tmp_path).add("serving", source="fragile").add("later", source="fragile")
    # `Server` learns from the output that the start is over.
    script = f'{mount} && touch /mnt/log && {{ tail -f --pid=$$ /mnt/log & exec "$@" >>/mnt/log 2>&1; }}'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", TRIMARAN, "serve", "--launcher=process"]
    flags = ["--model-control-mode=explicit", "--load-model=serving", "--state-dir=/mnt/state", APART]
    with Server(probes.repository, *flags, command=command, env=probes.env | {"TMPDIR": "/mnt"}) as server:
        wait_until(lambda: "Trimaran has started" in server.log)
        filler = Path(f"/proc/{server.process.pid}/root/mnt/filler")
        with pytest.raises(OSError, match="No space left"):
            filler.write_bytes(bytes(2**23))

        for _ in range(50):  # its prints fill the log's last page too
            worker = psutil.Process(ask(server, "serving", "x" * 200)["pid"])
        status, refusal = server.http("/v2/repository/models/later/load", {})
        assert (status >= 400, b"No space left" in refusal) == (True, True), refusal
        server.service("scheduler").kill()
        assert wait_until(lambda: post(server, "serving")[0] == 200)
        worker.kill()
        wait_until(lambda: "No space left" in str(post(server, "serving")[1]))

        filler.unlink()
        wait_until(lambda: post(server, "serving")[0] == 200)
        server.json("/v2/repository/models/later/load", {})
        assert ask(server, "later")["text"] == "hello"
