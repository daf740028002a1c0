"""What a server with no authentication refuses by default, and the flags that allow it."""

import base64
import json
import subprocess

import psutil
import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.gateway.access.serving import BODY, call, error_of, write_models
from tests.gateway.platforms.serving import Api
from tests.gateway.watching import MODELS
from tests.support.server import HOST, TRIMARAN, Server, free_ports, wait_until

pytestmark = pytest.mark.slow

INFER, UNLOAD = "/v2/models/echo/infer", "/v2/repository/models/echo/unload"
PAGE, OTHER_PAGE = "https://app.test", "https://other.test"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (port,) = free_ports(1)
    flags = "--allow-sagemaker", f"--sagemaker-port={port}", "--allow-openai"
    with Server(*write_models(tmp_path_factory.mktemp("closed")), *flags) as running:
        running.sagemaker = Api(port)
        yield running


@pytest.fixture(scope="module")
def permissive(tmp_path_factory):
    flags = [f"--allowed-origins={PAGE}", "--allowed-hosts=models.test,*.corp.test", "--http-max-input-size=10000"]
    flags += ["--allow-remote-uploads", "--allow-remote-log-off", "--access-log=true"]
    with Server(*write_models(tmp_path_factory.mktemp("permissive")), *flags) as running:
        running.main = Api(running.http_port)
        yield running


@pytest.mark.parametrize(("flags", "address"), [([], HOST), (["--listen-address=127.0.0.2"], "127.0.0.2")])
def test_serve_listens_on_loopback_and_one_flag_moves_all_three_ports(tmp_path, flags, address):
    ports, log = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True)), tmp_path / "log"
    (tmp_path / "models").mkdir()
    command = [TRIMARAN, "serve", "--launcher=process", f"--model-repository={tmp_path / 'models'}", *flags]
    command += ["--model-control-mode=explicit", *(f"--{name}-port={port}" for name, port in ports.items())]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_until(lambda: "Trimaran has started" in log.read_text() or process.poll() is not None)
            tree = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            sockets = [each for member in tree for each in member.net_connections() if each.status == "LISTEN"]
        finally:
            process.terminate()
    assert {tuple(each.laddr) for each in sockets} == {(address, port) for port in ports.values()}
    assert ("--listen-address=0.0.0.0" in log.read_text().splitlines()[0]) == (not flags)


def upload(mark):
    """A model that leaves a mark when its code runs."""
    source = f"open({str(mark)!r}, 'w').close()\n{(MODELS / 'echo/1/model.py').read_text()}".encode()
    tensors = [{"name": "X", "data_type": "TYPE_INT32", "dims": [-1]}]
    return json.dumps({"backend": "python", "input": tensors, "output": tensors}), source


def test_a_peer_on_loopback_brings_no_code(server, permissive, tmp_path):
    config, source = upload(mark := tmp_path / "mark")
    path, files = "/v2/repository/models/sent/load", {"file:1/model.py": base64.b64encode(source).decode()}
    for parameters in ({"config": config}, {"config": config, **files}):
        status, error = error_of(server.http(path, {"parameters": parameters}))
        assert status == 403 and "--allow-remote-uploads" in error
    parameters = {"config": {"string_param": config}, "file:1/model.py": {"bytes_param": source}}
    message = pb.RepositoryModelLoadRequest(model_name="sent", parameters=parameters)
    assert call(server.grpc_url, "RepositoryModelLoad", message)[0] == "PERMISSION_DENIED"
    answer = server.sagemaker("POST", "/models", {"model_name": "sent", "url": str(MODELS / "echo")})
    assert answer.status == 403 and "--allow-remote-uploads" in answer.json["error"]
    assert not mark.exists()

    assert call(permissive.grpc_url, "RepositoryModelLoad", message)[0] == "OK"
    assert mark.exists()


@pytest.mark.parametrize("level", ["log_info", "log_warning", "log_error"])
def test_the_log_stays_on(server, permissive, level):
    status, error = error_of(server.http("/v2/logging", {level: False, "log_verbose_level": 3}))
    assert status == 403 and "--allow-remote-log-off" in error
    message = pb.LogSettingsRequest(settings={level: {"bool_param": False}})
    assert call(server.grpc_url, "LogSettings", message)[0] == "PERMISSION_DENIED"
    settings = server.json("/v2/logging", {level: True})
    assert (settings[level], settings["log_verbose_level"]) == (True, 0)
    assert [permissive.json("/v2/logging", {level: value})[level] for value in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": PAGE}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Origin": "http://localhost:3000"}, "--allowed-origins"),
        ({"Host": "page.test:8000"}, "--allowed-hosts"),
        ({"Host": "localhost.page.test"}, "--allowed-hosts"),
        ({"Host": "page.test", "Origin": "http://page.test"}, "--allowed-hosts"),
    ],
)
def test_another_sites_page_changes_and_reads_nothing(server, headers, flag):
    headers = headers | {"Content-Type": "text/plain"}
    assert server.http(INFER, BODY)[0] == 200
    for answer in (
        server.http(UNLOAD, b"{}", headers),
        server.http(INFER, BODY, headers),
        server.http("/v2/models/echo/config", None, headers),
        server.http("/nowhere", None, headers),
        server.http("/metrics", None, headers, server.metrics_port),
        server.http("/invocations", BODY, headers, server.sagemaker.port),
    ):
        status, error = error_of(answer)
        assert status == 403 and flag in error
    assert server.http("/v1/models", None, headers)[0] == 403
    assert server.http(INFER, BODY)[0] == 200


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST.", "app.localhost", "[::1]:8000", "0.0.0.0:8000"])
def test_this_machines_names_and_their_own_pages_pass(server, host):
    assert server.http(INFER, BODY, {"Host": host})[0] == 200
    assert server.http(INFER, BODY, {"Host": host, "Origin": f"http://{host}"})[0] == 200


def test_allowed_hosts(permissive):
    statuses = {"Models.test:80": 200, "a.corp.test": 200, "localhost": 200, "acorp.test": 403, "a.models.test": 403}
    assert {host: permissive.http(INFER, BODY, {"Host": host})[0] for host in statuses} == statuses


def test_an_allowed_page_may_read_every_kind_of_answer(permissive):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    preflight = permissive.main("OPTIONS", INFER, None, {"Origin": PAGE, **asking})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    for path, body, status in [
        (INFER, BODY, 200),
        (INFER, b"{", 400),
        (INFER, bytes(20_000), 400),
        ("/v2/models/echo/generate_stream", {"X": [7]}, 200),
        ("/v2/repository/index", {}, 200),
    ]:
        answer = permissive.main("POST", path, body, {"Origin": PAGE})
        assert (answer.status, answer.headers.get_all("Access-Control-Allow-Origin")) == (status, [PAGE])
    for method, headers in (("OPTIONS", asking), ("POST", {})):
        answer = permissive.main(method, UNLOAD, None, {"Origin": OTHER_PAGE, **headers})
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (403, None)
