"""Warm-up, probes and the deep health report on a real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_nvml import MadeUpGpus
from tests.support.server import Server, wait_until
from tests.support.versions import CONFIG, infer, write_model, write_version

PROBE = "probe: {inputs: {X: [-1]}, expect: {Y: [1]}, every_s: 0.02}"
WARM_UP = """
model_warmup { name: "w" batch_size: 1 inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }
"""
LAYERS = ["process", "repository", "version", "backend", "device", "inference"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository, "--model-control-mode=explicit", "--cache-config=local,size=1048576") as server:
        yield server


@pytest.fixture
def model(server, repository, request):
    folder = repository / request.node.originalname[5:45]
    yield folder
    wait_until(lambda: server.http(f"/v2/repository/models/{folder.name}/unload", {})[0] == 200)


def load(server, model):
    """The error, if there is one."""
    return json.loads(server.http(f"/v2/repository/models/{model.name}/load", {})[1] or "{}").get("error", "")


def deep(server, model=None):
    status, body = server.http(f"/v2/models/{model.name}/health/deep" if model else "/v2/health/deep")
    report = json.loads(body)
    return status, report["status"], {name: layer["status"] for name, layer in report["layers"].items()}, body.decode()


def test_an_instance_takes_traffic_only_after_its_warm_up(server, model, tmp_path):
    hold, warming = tmp_path / "hold", tmp_path / "warming"
    behaviour = f"""y = os.getpid()
        while x == 0 and os.path.exists('{hold}'):
            open('{warming}', 'w').close()
            time.sleep(0.01)"""
    write_model(model, config=WARM_UP + "instance_group { count: 1 kind: KIND_CPU }")
    write_version(model, 1, behaviour)
    assert load(server, model) == ""
    first = infer(server, model.name, 1)

    hold.touch()
    write_model(model, config=WARM_UP + "instance_group { count: 2 kind: KIND_CPU }")
    with ThreadPoolExecutor(8) as pool:
        loading = pool.submit(load, server, model)
        wait_until(warming.exists)
        try:
            assert set(pool.map(lambda _: infer(server, model.name, 1), range(100))) == {first}
            assert not loading.done()
        finally:
            hold.unlink()
        assert loading.result() == ""
        wait_until(lambda: len(set(pool.map(lambda _: infer(server, model.name, 1), range(50)))) == 2)


@pytest.mark.parametrize(
    ("behaviour", "phrase"),
    [
        ("y = 5", "output 'Y' has 5 at element 0, not 1"),
        ("raise ValueError('no weights')", "no weights"),
        ("time.sleep(0.3)", "max_latency_ms is 250"),
    ],
)
def test_a_version_that_fails_its_probe_gets_no_traffic(server, model, behaviour, phrase):
    write_model(model, PROBE)
    write_version(model, 1)
    write_version(model, 2, answer=1)
    assert load(server, model) == ""
    write_model(model, PROBE.replace("every_s", "max_latency_ms: 250, every_s") if "sleep" in behaviour else PROBE)
    write_version(model, 2, behaviour + "; y += 100 * (x >= 0)", answer=1)
    error = load(server, model)
    assert "version 2 failed the probe" in error
    assert phrase in error
    assert infer(server, model.name) == (2, 1)
    assert deep(server, model)[:2] == (200, "degraded")


def test_a_probe_repeats_uncounted_and_uncached(server, model, tmp_path):
    broken = tmp_path / "broken"
    write_model(model, PROBE, "response_cache { enable: true }")
    write_version(model, 1, f"y += os.path.exists('{broken}')")
    assert load(server, model) == ""
    assert infer(server, model.name, -1) == (1, 1)  # the probe's own request is now in the cache
    assert deep(server, model)[:3] == (200, "ok", dict.fromkeys(LAYERS, "ok"))

    broken.touch()
    wait_until(lambda: server.http(f"/v2/models/{model.name}/ready")[0] != 200)
    assert server.http("/v2/health/ready")[0] != 200
    status, overall, layers, body = deep(server)
    assert (status, overall, layers["inference"], layers["backend"]) == (503, "failing", "failing", "ok")
    assert "has 2 at element 0, not 1" in body

    broken.unlink()
    wait_until(lambda: server.http(f"/v2/models/{model.name}/ready")[0] == 200)
    [statistics] = server.json(f"/v2/models/{model.name}/stats")["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == (1, 1)
    assert statistics["inference_stats"]["success"]["count"] == 1


def test_sequence_models_and_ensembles_are_probed(server, model, repository):
    write_model(model, PROBE, "sequence_batching {}")
    write_version(model, 1)
    (repository / "outer/1").mkdir(parents=True)
    (repository / "outer/trimaran.yaml").write_text(PROBE)
    (repository / "outer/config.pbtxt").write_text(
        CONFIG.replace('backend: "python"', 'platform: "ensemble"')
        + f'ensemble_scheduling {{ step {{ model_name: "{model.name}" model_version: -1 '
        'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }'
    )
    assert load(server, repository / "outer") == ""
    for probed in (model, repository / "outer"):
        assert deep(server, probed)[2]["inference"] == "ok"
        assert server.json(f"/v2/models/{probed.name}/stats")["model_stats"][0]["execution_count"] == 0
    server.json("/v2/repository/models/outer/unload", {})


def test_probes_neither_keep_a_model_awake_nor_wake_it(server, model):
    write_model(model, PROBE + "\nscaling: {min_instances: 0, max_instances: 1, scale_down_after_s: 1}")
    write_version(model, 1)
    assert load(server, model) == ""
    wait_until(lambda: "scaled to zero" in deep(server, model)[3])
    for _ in range(50):
        status, _, _, body = deep(server, model)
        assert (status, "scaled to zero" in body) == (200, True)
    assert infer(server, model.name) == (1, 1)


def test_health_without_control_and_of_absent_models(server, model):
    write_model(model, PROBE)
    write_version(model, 1)
    assert server.http(f"/v2/models/{model.name}/health/deep")[0] == 404
    assert load(server, model) == ""
    control = server.service("control")
    control.suspend()
    try:
        status, overall, layers, _ = deep(server, model)
    finally:
        control.resume()
    assert (status, overall) == (200, "degraded")
    assert layers == dict(zip(LAYERS, ["degraded", "unknown", "ok", "ok", "unknown", "ok"], strict=True))
    wait_until(lambda: server.http(f"/v2/repository/models/{model.name}/unload", {})[0] == 200)
    status, _, layers, _ = deep(server, model)
    assert (status, layers["version"]) == (503, "failing")


def test_warm_up_runs_on_each_gpu_and_a_lost_gpu_or_repository_shows(tmp_path):
    """The GPUs are made up."""
    model, gpus = tmp_path / "models/m", MadeUpGpus(tmp_path / "gpus", {}, {})
    write_model(model, config=WARM_UP + "instance_group { kind: KIND_GPU gpus: [0, 1] }")
    write_version(model, 1, f"open('{tmp_path}/warm' + self.args['model_instance_device_id'], 'w').close()")
    with Server(model.parent, env=gpus.environment()) as server:
        assert sorted(file.name for file in tmp_path.glob("warm*")) == ["warm0", "warm1"]
        wait_until(lambda: deep(server)[1] == "ok")
        gpus.change(1, is_lost=True)
        model.parent.rename(tmp_path / "elsewhere")
        wait_until(lambda: deep(server)[2]["repository"] == "degraded")
        status, overall, layers, body = deep(server)
        assert (status, overall, layers["device"], layers["backend"]) == (200, "degraded", "degraded", "ok")
        assert re.search(r"GPU 1 on \S+ does not answer", body)
