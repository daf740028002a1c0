"""A canary on a real controller, with made-up workers and a fake clock."""

import asyncio

from tests.control.world import World
from trimaran.control.activity import RecentActivity
from trimaran.control.resize import scale
from trimaran.control.storage.last_good import LastGoodStore
from trimaran.control.traffic import canaries as canaries_module
from trimaran.control.traffic.probes import ProbeResults
from trimaran.wire.proto.control_pb2 import Activity, ActivityReport

CANARY = {"trimaran.yaml": b"canary: {}"}


def test_a_cold_start_is_no_stall(tmp_path, monkeypatch):
    now_s = 0
    monkeypatch.setattr(canaries_module, "monotonic", lambda: now_s)
    with asyncio.Runner() as runner:
        world = World(tmp_path, runner)
        controller, activity = world.controller, RecentActivity(lambda _: True, lambda: now_s)
        last_good = LastGoodStore(controller.state, controller.wanted, controller.options)
        canaries = canaries_module.Canaries(controller, last_good, activity, ProbeResults(controller))
        world.admit = canaries.admit
        world.load(files=CANARY)
        reload = world.begin(files=CANARY | {"2/model.py": b""})
        world.tell("READY", *world.starting)
        runner.run(asyncio.wait_for(reload, 60))
        stable, candidate = controller.state.of("m")

        def verdict_after_holding_a_request():
            nonlocal now_s
            heard = [Activity(revision=stable.id, successes=20), Activity(revision=candidate.id, open_requests=1)]
            for _ in range(2):
                now_s += 100
                activity.record(ActivityReport(revisions=heard))
                verdict = canaries._judge(controller.wanted.canary("m"), candidate, stable)
            return verdict.action

        world.scale(0)
        world.end(*world.specs)
        world.spawn(scale(controller, "m", 1))
        assert verdict_after_holding_a_request() == "wait"
        world.tell("READY", *world.starting)
        assert verdict_after_holding_a_request() == "roll back"


def test_the_traffic_moves_before_a_canary_drains_even_while_its_verdict_is_being_saved(tmp_path, monkeypatch):
    with asyncio.Runner() as runner:
        world = World(tmp_path, runner)
        controller = world.controller
        last_good = LastGoodStore(controller.state, controller.wanted, controller.options)
        activity = RecentActivity(lambda _: True)
        canaries = canaries_module.Canaries(controller, last_good, activity, ProbeResults(controller))
        world.admit = canaries.admit
        world.load(files=CANARY)
        reload = world.begin(files=CANARY | {"2/model.py": b""})
        world.tell("READY", *world.starting)
        runner.run(asyncio.wait_for(reload, 60))
        world.settle()

        monkeypatch.setattr(controller.wanted, "update", lambda *_, **__: asyncio.Event().wait())  # a slow disk
        world.applies_catalogs = False
        world.spawn(canaries.end("m", "rolled back", "a test"))
        world.spawn(canaries._check("m"))
        assert [each.share for each in controller.catalog.build().splits[0].shares] == [1, 0]
        assert world.phases == ["SERVING", "CANDIDATE"]
