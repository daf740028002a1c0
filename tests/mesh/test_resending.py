"""What a gateway's links do with the requests of a scheduler that goes. The scheduler is played by hand."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop

from tests.mesh.test_links import OURS, End
from tests.support.server import HOST, TIMEOUT_S, free_ports
from trimaran.model.errors import ServingError
from trimaran.model.request import Request, Response
from trimaran.wire.links import scheduler_links
from trimaran.wire.links.dialling import listen
from trimaran.wire.messages import Forwarded
from trimaran.wire.proto.control_pb2 import Catalog, Revision
from trimaran.wire.request_memory import RequestMemory

PURE, IMPURE, PURE_ENSEMBLE, IMPURE_ENSEMBLE, OUTER_ENSEMBLE = range(1, 6)
_MODELS = {
    PURE: ("pure", []),
    IMPURE: ("impure", []),
    PURE_ENSEMBLE: ("pure_ensemble", ["pure"]),
    IMPURE_ENSEMBLE: ("impure_ensemble", ["pure", "impure"]),
    OUTER_ENSEMBLE: ("outer_ensemble", ["impure_ensemble"]),
}
ROOM_BYTES = 20 * 1024


class Call(asyncio.Queue):
    respond = asyncio.Queue.put_nowait

    async def error(self):
        return (await self.get()).failure.message


class Stage:
    def __init__(self):
        self.address, self.ends = f"{HOST}:{free_ports(1)[0]}", []
        self.links = scheduler_links.SchedulerLinks("gateway", OURS, memory=RequestMemory(ROOM_BYTES))
        self.catalog = Catalog(epoch=1, number=1, schedulers=[{"address": self.address}])
        for key, (model, steps) in _MODELS.items():
            revision = self.catalog.revisions.add(id=key, model=model, version=1, scheduler_id=self.address)
            revision.phase, revision.replay = Revision.PHASE_SERVING, key != IMPURE
            for step in steps:
                revision.config.ensemble_scheduling.step.add(model_name=step)

    def new_link(self):
        self.ends.append(End())
        return self.ends[-1].link

    def submit(self, revision, **fields):
        call = Call()
        call.number = self.links.submit(Request([], [], revision=revision, **fields), call)
        return call

    async def apply_ownership(self):
        """The next request to reach the scheduler."""
        while True:
            message = await self.ends[-1].heard.get()
            if isinstance(message, Request | Forwarded):
                return message if isinstance(message, Forwarded) else Forwarded(message)

    async def restart(self):
        before = len(self.ends)
        self.ends[-1].link.close()
        while len(self.ends) == before:
            await asyncio.sleep(0.005)

    def answer(self, call, final=True):
        self.ends[-1].link.send(Response(call.number, [], final))


@asynccontextmanager
async def staged():
    stage = Stage()
    stage.server = await listen(stage.address, OURS, stage.new_link)
    await stage.server.start_serving()
    stage.links.apply(stage.catalog)
    async with asyncio.timeout(TIMEOUT_S):
        await stage.links.connections[stage.address].opened.wait()
        yield stage
    stage.server.close()
    assert stage.links.memory.free_bytes == ROOM_BYTES


def test_only_what_is_replayable_unanswered_and_wanted_is_resent_and_in_order():
    async def run():
        async with staged() as stage:
            impure = [stage.submit(key) for key in (IMPURE, IMPURE_ENSEMBLE, OUTER_ENSEMBLE)]
            answered, started, cancelled, *resent = (stage.submit(key) for key in [PURE] * 4 + [PURE_ENSEMBLE])
            stage.links.cancel(cancelled.number)
            stage.answer(answered)
            stage.answer(started, final=False)
            await started.get()
            await stage.restart()
            for call in (*impure, started):
                assert "the scheduler stopped" in await call.error()
            for call in resent:
                assert (await stage.apply_ownership()).request.call == call.number
                stage.answer(call)
                assert (await call.get()).failure is None
            assert (answered.qsize(), cancelled.qsize()) == (1, 0)

    uvloop.run(run())


def test_a_request_is_resent_three_times_with_its_name_and_less_time():
    async def run():
        async with staged() as stage:
            call, left_us = stage.submit(PURE, timeout_us=10**9), 10**9
            await stage.apply_ownership()
            stage.catalog.revisions[0].id = 99  # it is reloaded
            stage.links.apply(stage.catalog)
            for _ in range(3):
                await stage.restart()
                late = await stage.apply_ownership()
                assert (late.name, 0 < late.request.timeout_us < left_us) == (("pure", 1), True)
                left_us = late.request.timeout_us
            await stage.restart()
            assert "the scheduler stopped" in await call.error()

    uvloop.run(run())


@pytest.mark.parametrize("revision", [PURE, PURE_ENSEMBLE])
@pytest.mark.parametrize("is_sent_first", [True, False])
@pytest.mark.parametrize(
    ("phases", "is_resent"),
    [
        (["PHASE_INSPECTING"], True),
        (["PHASE_INSPECTING", "PHASE_DRAINING"], True),
        (["PHASE_INSPECTING", "PHASE_LOADING"], False),
        (["PHASE_CANDIDATE"], False),
        (["PHASE_SERVING", "PHASE_DRAINING"], False),
    ],
)
def test_a_reload_turns_resending_off_only_once_its_config_is_final(revision, is_sent_first, phases, is_resent):
    async def run():
        async with staged() as stage:
            call = stage.submit(revision) if is_sent_first else None
            new = stage.catalog.revisions.add(id=99, model="pure", version=1, scheduler_id=stage.address, replay=False)
            for new.phase in phases:
                stage.links.apply(stage.catalog)
            call = call or stage.submit(revision)
            await stage.apply_ownership()
            await stage.restart()
            if is_resent:
                assert call.empty()
                await stage.apply_ownership()
                stage.answer(call)
            assert ((await call.get()).failure is None) == is_resent

    uvloop.run(run())


def test_a_request_fails_if_no_scheduler_comes_back(monkeypatch):
    async def run():
        async with staged() as stage:
            call = stage.submit(PURE)
            await stage.apply_ownership()
            stage.server.close()
            stage.ends[-1].link.close()
            assert "cannot be reached" in await call.error()

    monkeypatch.setattr(scheduler_links, "WAITING_TIMEOUT_S", 0.01)
    uvloop.run(run())


def test_a_gateway_holds_only_so_much_and_keeps_room_for_other_models_and_open_sequences():
    async def run():
        async with staged() as stage:
            calls = [stage.submit(PURE) for _ in range(15)]
            with pytest.raises(ServingError, match="--request-memory-limit"):
                stage.submit(PURE)
            with pytest.raises(ServingError, match="--request-memory-limit"):
                stage.submit(IMPURE, parameters={"note": "x" * 4096})
            calls += [stage.submit(IMPURE), stage.submit(PURE, sequence_id=1)]
            for call in calls:
                stage.links.cancel(call.number)

    uvloop.run(run())


def test_a_request_that_a_scheduler_forwards_is_resent_with_what_it_carries():
    async def run():
        async with staged() as stage:
            call, request = Call(), Request([], [], revision=PURE)
            call.number = stage.links.submit(request, call, Forwarded(request, (("w1", 7),), has_lost_worker=True))
            await stage.apply_ownership()
            await stage.restart()
            late = await stage.apply_ownership()
            assert (late.ancestry, late.has_lost_worker) == ((("w1", 7),), True)
            stage.answer(call)
            assert (await call.get()).failure is None

    uvloop.run(run())
