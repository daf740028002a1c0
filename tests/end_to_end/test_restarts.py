"""A restart gives no unproved or rolled-back version the traffic."""

import json
import shutil
from pathlib import Path

import pytest

from tests.end_to_end.test_changes_together import ENDLESS, EXPLICIT, answers, load
from tests.end_to_end.test_own_folder import IMPORTS_COMMON
from tests.support.operator import status_of
from tests.support.server import Server
from tests.support.versions import ALL_VERSIONS, rollout, write_model, write_version

# `state` is as dff990e left it after it had served `models`. Neither is ever edited.
RELEASED = Path(__file__).with_name("released_state")
# Likewise, after it had rolled back each model's newest files. It made these models' digests in another way.
RELEASED_ROLL_BACKS = Path(__file__).with_name("released_roll_backs")


@pytest.mark.parametrize("has_state_dir", [False, True])
def test_a_restart_begins_with_what_had_proved_itself(tmp_path, has_state_dir):
    models = tmp_path / "models"
    flags = [EXPLICIT, "--load-model=*", *[f"--state-dir={tmp_path}/state"] * has_state_dir]
    for name in ("aborted", "overwritten", "arrives", "promoted", "sharing"):
        write_model(models / name, ENDLESS)
    write_model(models / "failed")
    write_model(models / "late")
    write_model(models / "weighed", config=ALL_VERSIONS)
    for folder in models.iterdir():
        write_version(folder, 1)
    write_version(models / "weighed", 2)
    write_version(models / "sharing", 1, IMPORTS_COMMON)
    names = [folder.name for folder in models.iterdir()]
    (models / "common.py").write_text("VALUE = 10")

    with Server(models, *flags) as server:
        assert answers(server, "sharing") == {(1, 10)}
        (models / "common.py").write_text("VALUE = 20")
        write_version(models / "aborted", 2)
        write_version(models / "promoted", 2)
        write_version(models / "overwritten", 1, answer=11)
        shutil.copy(models / "aborted/trimaran.yaml", models / "late")  # it gains `canary` with its bad files
        write_version(models / "late", 1, answer=11)
        for name in ("aborted", "overwritten", "late", "sharing", "promoted"):
            load(server, name)
            assert rollout(server, name, "promote" if name == "promoted" else "abort").returncode == 0
        assert rollout(server, "weighed", "weights", "1=1").returncode == 0
        (models / "failed/2").mkdir()
        (models / "failed/2/model.py").write_text("raise ValueError('a typo')")
        assert server.http("/v2/repository/models/failed/load", {})[0] == 400
    write_version(models / "arrives", 2)

    with Server(models, *flags) as server:
        assert {name: answers(server, name) for name in names} == {
            "aborted": {(1, 1)},
            "overwritten": {(1, 1)},
            "late": {(1, 1)},
            "sharing": {(1, 10)},
            "arrives": {(1, 1), (2, 2)},
            "promoted": {(2, 2)},
            "failed": {(1, 1)},
            "weighed": {(1, 1)},
        }
        assert "a typo" in status_of(server, "failed")["last_error"]
        assert server.http("/v2/health/ready")[0] == 200


def test_the_state_folder_of_the_last_release_opens_whole(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    wanted = json.loads((folder / "state/wanted.json").read_text())
    flags = [EXPLICIT, "--load-model=retired", f"--state-dir={folder}/state"]
    with Server(folder / "models", *flags) as server:
        assert {name: answers(server, name) for name in ("aborted", "weighed", "overridden", "sent")} == {
            "aborted": {(1, 1)},
            "weighed": {(1, 1)},
            "overridden": {(1, 101)},
            "sent": {(1, 1)},
        }
        assert "were rolled back" in status_of(server, "aborted")["last_error"]
        assert len(status_of(server, "sent")["instances"]) == 2
        assert server.http("/v2/models/retired/ready")[0] != 200
        # That release kept no copy of the files that served before these.
        assert server.http("/v2/models/overwritten/ready")[0] != 200
        assert "no earlier ones are left" in status_of(server, "overwritten")["last_error"]
    assert json.loads((folder / "state/wanted.json").read_text()) == wanted


def test_what_the_last_release_rolled_back_stays_out_of_service_until_it_changes(tmp_path):
    folder = shutil.copytree(RELEASED_ROLL_BACKS, tmp_path / "released")
    wanted = json.loads((folder / "state/wanted.json").read_text())
    with Server(folder / "models", EXPLICIT, f"--state-dir={folder}/state") as server:
        names = ("with_configs", "unbatched", "padded", "timed")
        assert {name: server.json(f"/v2/models/{name}")["versions"] for name in names} == {
            name: ["1"] for name in names
        }
        for name in names:
            assert "were rolled back" in status_of(server, name)["last_error"]
        assert server.http("/v2/models/overwritten/ready")[0] != 200
        assert "no earlier ones are left" in status_of(server, "overwritten")["last_error"]
        assert json.loads((folder / "state/wanted.json").read_text()) == wanted

        write_version(folder / "models/with_configs", 2, answer=22)
        load(server, "with_configs")
        assert answers(server, "with_configs") == {(1, 1), (2, 22)}


def test_a_released_roll_back_holds_although_the_model_rewrites_a_file_that_it_came_with(tmp_path):
    model = shutil.copytree(RELEASED_ROLL_BACKS / "models/with_configs", tmp_path / "models/m")
    (model / "pid").write_text("none")
    for file in model.glob("*/model.py"):
        writes = "for name in ('pid', 'new'): open(f'{args[\"model_repository\"]}/{name}', 'w').write(str(os.getpid()))"
        file.write_text(file.read_text().replace("self.args = args", writes))
    digest = "13816685b65dadd9d52f4b07faf3efa3dcb0f9309f23c14f9aef3489892da048"  # as dff990e saved it
    canary = {"version": 2, "stable_version": 1, "digest": digest, "state": "rolled back"}
    (tmp_path / "state").mkdir()
    (tmp_path / "state/wanted.json").write_text(json.dumps({"format": 1, "models": {"m": {"canary": canary}}}))
    for _ in range(2):
        with Server(model.parent, EXPLICIT, "--load-model=m", f"--state-dir={tmp_path}/state") as server:
            assert server.json("/v2/models/m")["versions"] == ["1"]
            assert "were rolled back" in status_of(server, "m")["last_error"]
    assert (model / "pid").read_text() != "none"
