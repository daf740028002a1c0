"""`trimaran control` restarts beside a real Ray cluster, and the operator's commands reach it over TCP."""

import json
import shutil

import psutil

from tests.end_to_end.probes import Probes, ask, post
from tests.end_to_end.test_reloading import edition
from tests.support.mesh import Mesh
from tests.support.server import is_gone, wait_until


def test_it_catches_up_with_the_repository_and_starts_afresh_if_its_work_is_unreadable(tmp_path):
    probes = Probes(tmp_path).add("kept").add("changed", edition("old")).add("removed")

    def ready_instances():
        versions = json.loads(mesh.operate("status", "--json"))["versions"]
        return {each["model"]: sum(one["ready"] for one in each["instances"]) for each in versions if each["instances"]}

    with Mesh(probes.repository) as mesh:
        mesh.head()
        mesh.node("a", env=probes.env)
        mesh.scheduler()
        gateway, control = mesh.gateway(), mesh.control()
        gateway.wait_for("ready")
        kept = psutil.Process(ask(gateway, "kept")["pid"])

        control.stop()
        probes.add("changed", edition("new"))
        shutil.rmtree(probes.repository / "removed")
        control = mesh.control().wait_for("ready")
        wait_until(lambda: ask(gateway, "changed")["edition"] == "new")
        assert post(gateway, "removed")[0] == 404
        assert ask(gateway, "kept")["pid"] == kept.pid
        mesh.operate("scale", "changed", "2")

        control.stop()
        (mesh.state_dir / "work/control.state").write_bytes(b"no database" * 1000)
        control = mesh.control().wait_for("ready")
        assert "the models are loaded afresh" in control.log
        wait_until(lambda: ready_instances() == {"kept": 1, "changed": 2})
        wait_until(lambda: post(gateway, "kept")[0] == 200 and is_gone(kept))
