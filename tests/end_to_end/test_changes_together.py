"""Where canaries, scaling, budgets, namespaces and restarts meet."""

import json
import shutil

import pytest

from tests.end_to_end.probes import Probes, ask
from tests.support.operator import operate, status_of
from tests.support.server import Server, wait_until
from tests.support.versions import ALL_VERSIONS, CONFIG, SteadyLoad, infer, rollout, write_model, write_version

EXPLICIT, UPLOADS = "--model-control-mode=explicit", "--allow-remote-uploads"
ENDLESS = "canary: {steps: [50], step_s: 3600, max_latency_ratio: 1000}"


def load(server, model, **parameters):
    server.json(f"/v2/repository/models/{model}/load", {"parameters": parameters})


def write_ensemble(folder, step, config=""):
    folder.mkdir()
    maps = 'input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1 {maps} }} }}'
    (folder / "config.pbtxt").write_text(CONFIG.replace('backend: "python"', 'platform: "ensemble"') + steps + config)


def answers(server, model):
    return {infer(server, model) for _ in range(40)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("together")
    for name in "ab":
        (root / name).mkdir()
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = [f"--model-repository={root}/b", "--model-namespacing=true", f"--state-dir={root}/state"]
    with Server(
        root / "a", EXPLICIT, UPLOADS, "--load-on-demand", "--cache-config=local,size=1000000", *flags
    ) as server:
        yield server


def begin_canary(server, folder, settings, behaviour="pass"):
    write_model(folder, settings)
    write_version(folder, 1)
    load(server, folder.name)
    write_version(folder, 2, behaviour)
    load(server, folder.name)


def test_the_autoscaler_sees_the_work_of_a_canary(server, root):
    settings = "canary: {steps: [100], step_s: 3600}\nscaling: {max_instances: 2, target_busy: 0.1}"
    begin_canary(server, root / "a/busy", settings, "time.sleep(0.05)")
    with SteadyLoad(server, "busy") as traffic:
        wait_until(lambda: sum(each["ready"] for each in status_of(server, "busy")["instances"]) == 2)
    assert set(traffic.outcomes) == {(2, 2)}
    operate(server, "unload", "busy")


def test_a_canary_whose_workers_keep_dying_is_rolled_back(server, root):
    begin_canary(server, root / "a/dying", ENDLESS.replace("}", ", max_error_rate: 1}"), "os._exit(3)")
    with SteadyLoad(server, "dying"):
        assert "its instances keep dying" in rollout(server, "dying", "--wait").stdout
    assert answers(server, "dying") == {(1, 1)}


def test_a_canary_that_cannot_wake_does_not_keep_the_old_version_down(server, root, tmp_path):
    folder = root / "a/asleep"
    begin_canary(server, folder, ENDLESS)
    with (folder / "2/model.py").open("a") as code:
        code.write(f"assert not os.path.exists('{tmp_path}/broken')")
    load(server, "asleep")
    assert operate(server, "scale", "asleep", 0)[0] == 0
    (tmp_path / "broken").touch()
    assert infer(server, "asleep")[0] in (1, 503)  # the old version answers, if it is picked and is up in time
    assert "it cannot start again" in rollout(server, "asleep", "--wait").stdout
    wait_until(lambda: infer(server, "asleep") == (1, 1))


def test_a_cached_ensemble_follows_its_steps_weights(server, root):
    write_model(root / "a/weighed", "traffic: {weights: {1: 1}}", ALL_VERSIONS)
    for version in (1, 2):
        write_version(root / "a/weighed", version)
    write_ensemble(root / "a/cached", "weighed", "response_cache { enable: true }")
    load(server, "cached")
    assert answers(server, "cached") == {(1, 1)}
    assert server.json("/v2/models/cached/stats")["model_stats"][0]["inference_stats"]["cache_hit"]["count"]
    assert rollout(server, "weighed", "weights", "2=1").returncode == 0
    assert answers(server, "cached") == {(1, 2)}

    assert operate(server, "unload", "cached", "--dependents")[0] == 0
    assert "weighed" not in json.loads((root / "state/wanted.json").read_text())["models"]
    load(server, "weighed")
    assert answers(server, "weighed") == {(1, 1)}


def test_an_ensemble_with_an_override_keeps_its_step_when_the_name_comes_to_be_shared(server, root):
    for repository, answer in (("a", 10), ("b", 20)):
        write_model(root / repository / "twin")
        write_version(root / repository / "twin", 1, answer=answer)
        if repository == "a":
            write_ensemble(root / "a/tuned", "twin")
            load(server, "tuned")
            config = json.dumps(server.json("/v2/models/tuned/config"))
            load(server, "tuned", config=config)
    load(server, "twin")
    assert infer(server, "tuned") == (1, 10)
    load(server, "tuned", config=config)
    load(server, "twin")
    assert infer(server, "tuned") == (1, 10)
    assert "resolve ambiguity" in infer(server, "twin")[1]

    assert operate(server, "scale", f"{root}/b::twin", 1)[0] == 0
    operate(server, "unload", "twin")
    assert "::twin" not in (root / "state/wanted.json").read_text()


def test_why_a_reload_failed_outlasts_control(server, root):
    write_model(root / "a/spoilt")
    write_version(root / "a/spoilt", 1)
    load(server, "spoilt")
    write_model(root / "a/spoilt", config="nonsense: 1")
    assert operate(server, "load", "spoilt")[0] == 1
    server.service("control").kill()
    wait_until(lambda: operate(server, "status")[0] == 0)
    assert "nonsense" in status_of(server, "spoilt")["last_error"]


def test_a_restarted_server_starts_on_the_last_version_that_passed(tmp_path):
    folder, flags = tmp_path / "models/m", [f"--state-dir={tmp_path}/state", EXPLICIT]
    folder.parent.mkdir()
    with Server(folder.parent, *flags) as server:
        begin_canary(server, folder, ENDLESS)
        rollout(server, "m", "abort")
        write_version(folder, 3)
        load(server, "m")
    with Server(folder.parent, *flags) as server:
        assert answers(server, "m") == {(1, 1), (3, 3)}
        rollout(server, "m", "abort")
    with Server(folder.parent, *flags) as server:
        assert answers(server, "m") == {(1, 1)}


def test_an_upload_that_served_is_kept_until_the_next_has_passed_its_canary(tmp_path):
    folder, flags = tmp_path / "sent", [f"--state-dir={tmp_path}/state", EXPLICIT]
    (tmp_path / "models").mkdir()
    write_model(folder, ENDLESS)
    with Server(tmp_path / "models", *flags) as server:
        for answer in (10, 20, 30):
            write_version(folder, 1, answer=answer)
            assert operate(server, "load", "m", "--upload", folder)[0] == 0
        rollout(server, "m", "abort")
    with Server(tmp_path / "models", *flags) as server:
        assert answers(server, "m") == {(1, 10)}
        assert [rollout(server, "m", action).returncode for action in ("start", "promote")] == [0, 0]
        assert answers(server, "m") == {(1, 30)}
        assert len(list((tmp_path / "state/uploads").iterdir())) == 1


def test_a_poll_forgets_a_broken_model_that_went_while_control_was_away(tmp_path):
    write_model(tmp_path / "good")
    write_version(tmp_path / "good", 1)
    write_model(tmp_path / "broken")
    with Server(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=1", "--exit-on-error=false") as server:
        assert server.http("/v2/health/ready")[0] != 200
        control = server.service("control")
        control.suspend()
        shutil.rmtree(tmp_path / "broken")
        control.kill()
        wait_until(lambda: server.http("/v2/health/ready")[0] == 200)


WARMS_UP_ON_ANOTHER = """
import caller

class TritonPythonModel(caller.TritonPythonModel):
    def initialize(self, args):
        assert not caller.call("callee", "hello").exec().has_error()
"""


def test_under_a_budget_the_first_model_may_call_another_as_it_loads(tmp_path):
    probes = Probes(tmp_path).add("first", source="caller").add("callee")
    (probes.repository / "first/1/model.py").write_text(WARMS_UP_ON_ANOTHER)
    with probes.server(EXPLICIT, "--load-on-demand", "--model-memory-budget=4GiB") as server:
        assert ask(server, "first", "ready callee") is True
