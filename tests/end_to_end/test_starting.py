"""How `trimaran serve` starts, and how it says that it cannot."""

import fcntl
import http.client
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import tritonclient.grpc as grpcclient

from tests.end_to_end.probes import Probes, ask, ask_grpc
from tests.support.server import HOST, TIMEOUT_S, TRIMARAN, Server, wait_until

SERVICES = ("http", "grpc", "metrics")


@pytest.fixture
def probes(tmp_path):
    return Probes(tmp_path).add("probe")


def addresses(log):
    return dict(re.findall(r"^ +(HTTP|gRPC|Metrics) +(\S+)$", log, re.MULTILINE))


def status_of(address, path):
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def failed_start(probes, *flags):
    """The last line. The output ends only when every process that shares it has gone."""
    listeners = [f"--{service}-{setting}" for service in SERVICES for setting in (f"address={HOST}", "port=0")]
    command = [TRIMARAN, "serve", f"--model-repository={probes.repository}", "--launcher=process", *listeners, *flags]
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temp_dir:  # short enough for Unix sockets
        env = os.environ | probes.env | {"TMPDIR": temp_dir}
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
        assert list(Path(temp_dir).iterdir()) == []
    assert result.returncode > 0, result.stderr
    assert "Trimaran has started" not in result.stderr
    return result.stderr.splitlines()[-1]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "transport"),
    [
        (HOST, "ngh2"),
        *(
            pytest.param("[::1]", transport, marks=pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6"))
            for transport in ("ngh2", "grpcio")
        ),
    ],
)
def test_port_0_takes_free_ports_and_prints_them(probes, host, transport):
    flags = [f"--{service}-{setting}" for service in SERVICES for setting in (f"address={host.strip('[]')}", "port=0")]
    with closing(probes.server(*flags, f"--grpc-transport={transport}").start()) as server:
        wait_until(lambda: len(addresses(server.log)) == 3 or server.process.poll() is not None)
        printed = addresses(server.log)
        assert [address.rpartition(":")[0] for address in printed.values()] == [host] * 3, server.log
        assert status_of(printed["HTTP"], "/v2/models/probe/ready") == 200
        assert status_of(printed["Metrics"], "/metrics") == 200
        with grpcclient.InferenceServerClient(printed["gRPC"]) as client:
            assert client.is_model_ready("probe")


def test_a_protocol_that_is_off_has_no_port(probes):
    with closing(probes.server("--allow-http=false").start()) as server:
        assert list(wait_until(lambda: addresses(server.log))) == ["gRPC", "Metrics"]
        assert ask_grpc(server, "probe")["text"] == "hello"
        sockets = [each for process in server.tree() for each in process.net_connections("inet")]
        assert {each.laddr.port for each in sockets if each.status == "LISTEN"} == {
            server.grpc_port,
            server.metrics_port,
        }


def test_it_starts_with_its_input_closed(probes):
    command = ("sh", "-c", 'exec "$@" <&- >&-', "sh", TRIMARAN, "serve", "--launcher=process")
    with Server(probes.repository, command=command, env=probes.env) as server:
        wait_until(lambda: server.http("/v2/health/ready")[0] == 200)
        assert ask(server, "probe", "say hello")["pid"] == ask_grpc(server, "probe")["pid"]


def test_its_folder_is_locked_against_the_cleaner_of_tmp(probes):
    with probes.server() as server, ExitStack() as held:
        folder = os.open(Path(server.service("gateway").cmdline()[-1]).parent, os.O_RDONLY)
        held.callback(os.close, folder)
        with pytest.raises(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_every_process_writes_to_the_log_file(probes, tmp_path):
    log_file = tmp_path / "my server.log"
    log_file.write_text("from an earlier run\n")
    with closing(probes.server(f"--log-file={log_file}").start()) as server:
        wait_until(lambda: "Trimaran has started" in log_file.read_text())
        ask(server, "probe", "say grüß")
    assert log_file.read_text().startswith("from an earlier run\n")
    for record in ("control] loaded 'probe'", "probe] warn: grüß", "supervisor] Trimaran has stopped"):
        assert record in log_file.read_text()
        assert record not in server.log


def test_the_rest_is_served_when_asked_to_go_on_after_an_error(probes):
    (probes.add("broken").repository / "broken/1/model.py").write_text("import no_such_module")
    with probes.server("--exit-on-error=false") as server:
        assert re.search(r"^ +broken +1 +UNAVAILABLE: .*no_such_module", server.log, re.MULTILINE)
        assert ask(server, "probe")["text"] == "hello"
        assert server.http("/v2/health/ready")[0] == 400


@pytest.mark.parametrize(
    ("launcher", "file", "text", "cause"),
    [
        ("process", "1/model.py", "import no_such_module", "No module named 'no_such_module'"),
        ("ray", "1/model.py", "import no_such_module", "No module named 'no_such_module'"),
        ("process", "1/model.py", "import os; os.abort()", "was killed by SIGABRT"),
        ("process", "config.pbtxt", 'backend: "python"\nmax_batch_sise: 8', "config.pbtxt:2"),
    ],
)
def test_a_bad_model_is_named_with_its_fault(probes, launcher, file, text, cause):
    (probes.add("broken").repository / "broken" / file).write_text(text)
    last_line = failed_start(probes, f"--launcher={launcher}")
    assert "'broken'" in last_line
    assert cause in last_line
    assert probes.gate("finalize-probe").visitors == probes.gate("initialize-probe").visitors != []


def test_a_failure_that_went_to_the_log_file_is_pointed_at(probes, tmp_path):
    (probes.repository / "probe/config.pbtxt").write_text("nonsense")
    log_file = tmp_path / "log"
    assert str(log_file) in failed_start(probes, f"--log-file={log_file}")
    assert "failed to load all models" in log_file.read_text()


@pytest.mark.parametrize(
    ("service", "transport"), [("http", "ngh2"), ("metrics", "ngh2"), ("grpc", "ngh2"), ("grpc", "grpcio")]
)
def test_a_port_in_use_is_named_with_its_flag(probes, service, transport):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        last_line = failed_start(probes, f"--{service}-port={port}", f"--grpc-transport={transport}")
    assert last_line == (
        f"error: cannot listen on {HOST}:{port}: Address already in use; choose another with --{service}-port"
    )


@pytest.mark.parametrize(
    ("flag", "help_given"),
    [
        ("--htp-port=1", "--http-port"),
        ("--http-port=eighty", "eighty"),
        ("--launcher=docker", "process"),
        ("--log-file=/no/such/folder/log", "--log-file: cannot write to '/no/such/folder/log'"),
    ],
)
def test_a_bad_flag_is_explained(probes, flag, help_given):
    assert help_given in failed_start(probes, flag)


def test_a_missing_repository_is_named(probes):
    shutil.rmtree(probes.repository)
    assert f"'{probes.repository}'" in failed_start(probes)
