"""However the server ends, it leaves nothing behind. When it is asked to stop, it first finishes what it has begun."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.end_to_end.probes import DECOUPLED, LAUNCHERS, Probes, ask, ask_grpc, post, stream
from tests.support.server import TIMEOUT_S, TRIMARAN, Server, is_gone, wait_until

NO_DEADLINE = "--exit-timeout-secs=600"  # a server that waited it out would fail the test


@pytest.fixture
def probes(tmp_path):
    return Probes(tmp_path).add("probe")


def ctrl_c(server):
    os.killpg(server.process.pid, signal.SIGINT)


def sigterm(server):
    server.process.terminate()


@contextmanager
def leaving_nothing(server):
    run_dir = Path(wait_until(lambda: server.service("gateway")).cmdline()[-1]).parent
    assert run_dir.is_dir()
    tree = server.tree()
    try:
        yield
        wait_until(lambda: all(map(is_gone, tree)), timeout_s=30)
        assert not run_dir.exists()
    finally:
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def turns_clients_away(server):
    try:
        return server.http("/v2/health/ready")[0] != 200
    except ConnectionError:
        return True


@pytest.mark.parametrize(
    ("stop", "launcher", "transport"),
    [(ctrl_c, "ray", "ngh2"), (ctrl_c, "process", "grpcio"), (sigterm, "process", "ngh2")],
)
def test_open_calls_finish_and_models_are_finalized(probes, stop, launcher, transport):
    probes.add("probe", instances=2).add("streamer", DECOUPLED, source="streamer")
    server = probes.server(NO_DEADLINE, f"--grpc-transport={transport}", launcher=launcher)
    with ThreadPoolExecutor() as threads, server, leaving_nothing(server):
        with probes.gate("held").closed() as gate:
            calls = [threads.submit(call, server, "probe", "held") for call in (ask, ask_grpc)]
            streaming = threads.submit(read_stream, server)
            wait_until(lambda: len(gate.visitors) == 3)
            stop(server)
            wait_until(lambda: turns_clients_away(server))
            assert server.process.poll() is None
            assert probes.gate("finalize-probe").visitors == []
        workers = {call.result(TIMEOUT_S)["pid"] for call in calls}
        assert streaming.result(TIMEOUT_S) == ["before held", "after held"]
        assert server.process.wait(TIMEOUT_S) == 0
    assert sorted(probes.gate("finalize-probe").visitors) == sorted(workers)
    assert server.log.endswith("Trimaran has stopped\n")
    assert "Traceback" not in server.log


def read_stream(server):
    with stream(server, "streamer", "held") as next_report:
        return [next_report()["text"], next_report()["text"]]


@pytest.mark.parametrize("transport", ["ngh2", "grpcio"])
def test_an_idle_stream_does_not_hold_up_the_exit(probes, transport):
    with probes.server(NO_DEADLINE, f"--grpc-transport={transport}") as server, stream(server, "probe", "hi") as read:
        assert read()["text"] == "hi"
        sigterm(server)
        assert server.process.wait(TIMEOUT_S) == 0


def test_a_request_is_dropped_when_the_exit_timeout_passes(probes):
    server = probes.server("--exit-timeout-secs=1")
    with ThreadPoolExecutor() as threads, server, leaving_nothing(server), probes.gate("held").closed() as gate:
        call = threads.submit(post, server, "probe", "held")
        wait_until(lambda: gate.visitors)
        sigterm(server)
        assert server.process.wait(TIMEOUT_S) == 0
        assert isinstance(call.exception(TIMEOUT_S), ConnectionError)
    assert "dropping the requests still open after 1 s (--exit-timeout-secs)" in server.log
    assert probes.gate("finalize-probe").visitors == gate.visitors


def test_a_finalize_that_hangs_is_cut_short(probes):
    with probes.server() as server, leaving_nothing(server), probes.gate("finalize-probe").closed() as gate:
        sigterm(server)
        assert server.process.wait(TIMEOUT_S) == 0
    assert len(gate.visitors) == 1
    assert "killing the workers of ['probe']" in server.log


def test_a_second_ctrl_c_does_not_wait(probes):
    server = probes.server(NO_DEADLINE)
    with ThreadPoolExecutor() as threads, server, leaving_nothing(server), probes.gate("held").closed() as gate:
        threads.submit(post, server, "probe", "held")
        wait_until(lambda: gate.visitors)
        ctrl_c(server)
        wait_until(lambda: "supervisor] stopping" in server.log)
        ctrl_c(server)
        assert server.process.wait(TIMEOUT_S) == 1


@pytest.mark.parametrize(("stop", "launcher"), [(ctrl_c, "ray"), (sigterm, "process")])
@pytest.mark.parametrize("moment", ["as the services start", "as a model loads"])
def test_a_signal_during_start_up_is_a_clean_stop(probes, stop, launcher, moment):
    server = probes.server(NO_DEADLINE, launcher=launcher)
    with probes.gate("initialize-probe").closed() as gate, closing(server.start()):
        wait_until(lambda: moment == "as the services start" or gate.visitors)
        with leaving_nothing(server):
            stop(server)
            assert server.process.wait(TIMEOUT_S) == 0
    assert server.log.endswith("Trimaran has stopped\n")
    assert [line for line in server.log.splitlines() if not line.startswith("I")] == []


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("victims", [["front"], ["supervisor"], ["front", "supervisor"]], ids=" and ".join)
def test_nothing_outlives_a_kill_9(probes, launcher, victims):
    """The two have one command line, so a kill by name hits both."""
    with ThreadPoolExecutor() as threads, probes.server(launcher=launcher) as server:
        front = psutil.Process(server.process.pid)
        processes = {"front": front, "supervisor": server.service("gateway").parent()}
        if len(victims) == 1:  # only the survivor can trace a process that has left the session
            assert psutil.Process(ask(server, "probe", "daemonize")["daemon"]) in server.tree()
        with probes.gate("held").closed() as gate, leaving_nothing(server):
            threads.submit(post, server, "probe", "held")
            wait_until(lambda: gate.visitors)
            for send in (psutil.Process.suspend, psutil.Process.kill):
                for victim in victims:
                    send(processes[victim])
            assert server.process.wait(TIMEOUT_S) != 0


def test_a_shells_helper_is_not_taken_for_part_of_the_server(probes, tmp_path):
    """After an exec it is the server's child, as `tee` is in `trimaran serve 2> >(tee log)`."""
    script = f'sleep 600 & echo $! >{tmp_path}/pid; exec "$@"'
    with Server(
        probes.repository, command=("sh", "-c", script, "sh", TRIMARAN, "serve", "--launcher=process"), env=probes.env
    ) as server:
        helper = psutil.Process(int((tmp_path / "pid").read_text()))
        sigterm(server)
        assert server.process.wait(TIMEOUT_S) == 0
        assert not is_gone(helper)
        helper.kill()
