"""A real server on each kind of store."""

import hashlib
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support.server import HOST, TIMEOUT_S, TRIMARAN, Server, wait_until
from trimaran.repository.stores import StoreUnavailable

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "model_repository/add_sub"
CODE, CONFIG = (EXAMPLE / "1/model.py").read_bytes(), (EXAMPLE / "config.pbtxt").read_bytes()
CHART_FLAGS = ("--strict-readiness=false", "--exit-on-error=false")
DOUBLING_CODE = CODE.replace(b"a + b", b"2 * (a + b)")


def total(server, model):
    inputs = [{"name": f"INPUT{n}", "datatype": "FP32", "shape": [1, 16], "data": [n + 1] * 16} for n in (0, 1)]
    return server.json(f"/v2/models/{model}/infer", {"inputs": inputs})["outputs"][0]["data"][0]


def config_vouching_for(code):
    checksum = b'parameters { key: "MD5:1/model.py" value: "%s" }' % hashlib.md5(code).hexdigest().encode()
    return CONFIG + b'model_repository_agents { agents { name: "checksum" %s } }' % checksum


def test_models_are_served_from_three_clouds_and_the_cache_outlives_the_server(s3, gs, azure, tmp_path):
    clouds = {"from_s3": s3, "from_gs": gs, "from_azure": azure}
    for model, cloud in clouds.items():
        cloud.put({f"{model}/config.pbtxt": CONFIG, f"{model}/1/model.py": CODE})
    flags = [f"--model-repository={gs.location}", f"--model-repository={azure.location}"]
    for is_first in (True, False):
        with Server(s3.location, *flags, f"--model-cache-dir={tmp_path / 'kept'}") as server:
            assert [total(server, model) for model in clouds] == [3, 3, 3]
            assert ("downloaded '" in server.log) == is_first


def test_polling_serves_the_old_files_until_the_new_match_their_checksum(s3):
    s3.put({"m/config.pbtxt": config_vouching_for(CODE), "m/1/model.py": CODE})
    with Server(s3.location, "--model-control-mode=poll", "--repository-poll-secs=1") as server:
        s3.put({"m/1/model.py": DOUBLING_CODE})
        wait_until(lambda: "Mismatched MD5 hash for file '1/model.py'" in server.log)
        assert total(server, "m") == 3
        s3.put({"m/config.pbtxt": config_vouching_for(DOUBLING_CODE)})
        wait_until(lambda: total(server, "m") == 6)

        s3.store.remove_bucket(s3.bucket)
        wait_until(lambda: "NoSuchBucket" in server.log)
        assert total(server, "m") == 6


def test_a_key_that_belongs_to_no_model_unloads_nothing(azure):
    azure.put({"m/config.pbtxt": CONFIG, "m/1/model.py": CODE})
    with Server(azure.location, "--model-control-mode=poll", "--repository-poll-secs=1") as server:
        azure.put({"../stray": b"x"})
        wait_until(lambda: "its models stay as they are" in server.log or server.process.poll() is not None)
        assert total(server, "m") == 3
        assert "could lead outside its folder" in server.log


def test_check_reads_a_bucket(s3):
    s3.put({"good/config.pbtxt": CONFIG, "good/1/model.py": CODE})
    s3.put({"bad/config.pbtxt": config_vouching_for(b"other code"), "bad/1/model.py": CODE})
    done = subprocess.run([TRIMARAN, "check", s3.location], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "good: ok" in done.stdout
    assert f"{s3.location}/bad/config.pbtxt" in done.stdout
    assert "Mismatched MD5 hash" in done.stdout


def test_a_server_with_wrong_credentials_exits_and_says_why(s3):
    server = Server(s3.location, env={"AWS_SECRET_ACCESS_KEY": "wrong-sesame"}).start()
    try:
        assert server.process.wait(TIMEOUT_S) != 0
    finally:
        server.close()
    assert "access was refused" in server.log
    assert "sesame" not in server.log
    assert "Traceback" not in server.log


def test_a_mistyped_prefix_stops_the_server(s3):
    s3.put({"m/config.pbtxt": CONFIG, "m/1/model.py": CODE})
    with closing(Server(s3.location[:-1], *CHART_FLAGS).start()) as server:
        assert server.process.wait(TIMEOUT_S) != 0
    assert f"there is nothing at the model repository '{s3.location[:-1]}'" in server.log


def test_a_prefix_is_present_once_it_has_any_object(cloud):
    with pytest.raises(StoreUnavailable, match="there is nothing at"):
        cloud.open().require_present()
    cloud.open(cloud.location.removesuffix("/models")).require_present()
    cloud.put({"README": b"no model yet"})
    cloud.open().require_present()


def test_a_store_that_fails_for_a_moment_at_start_up_is_tried_again(gs, stand_in):
    gs.put({"m/config.pbtxt": CONFIG, "m/1/model.py": CODE})
    failing = ["list-type", "model.py"]  # words of the requests that fail

    def pass_on(request):
        if any(word in unquote(request.path) for word in failing):
            return 503, b""
        with closing(HTTPConnection(HOST, gs.store.port)) as connection:
            connection.request("GET", request.path, headers=dict(request.headers))
            reply = connection.getresponse()
            return reply.status, reply.read(), reply.getheaders()

    env = {"GOOGLE_BASE_URL": f"http://{stand_in(pass_on)}"}
    with closing(Server(gs.location, *CHART_FLAGS, env=env).start()) as server:
        wait_until(lambda: "the store is failing or busy" in server.log)
        failing.pop(0)
        wait_until(lambda: "Trimaran has started" in server.log or server.process.poll() is not None)
        assert server.http("/v2/models/m/ready")[0] != 200
        failing.clear()
        wait_until(lambda: server.http("/v2/models/m/ready")[0] == 200)
        assert total(server, "m") == 3
