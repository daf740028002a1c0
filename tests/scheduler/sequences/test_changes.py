"""Sequences while workers die, instances retire and models reload."""

import pytest

from tests.scheduler.sequences.stateful import HELD_STATE, IDLE_MS, ITERATIVE, NO_START, STATE_IN_PLACE, config, seen
from tests.scheduler.simulation import TENSORS, row
from trimaran.wire.proto.control_pb2 import Revision

LOST = "model instance 'model_0' died and took its state along"


@pytest.mark.parametrize("state", ["", STATE_IN_PLACE])
def test_a_sequence_whose_worker_knew_its_state_dies_with_it(server, state):
    doomed, other = server.serve(state, instances=2)
    server.open(doomed, 1)
    server.open(other, 2)
    running, queued = server.step(1), server.step(1)
    unstarted = server.step(3, flags="start")
    doomed.die()
    assert "died while it ran the request" in running.error
    assert LOST in queued.error and LOST in server.step(1).error
    assert seen(other) == ["idle", "3 start"]
    other.finish()
    server.step(2)
    assert unstarted.result == {"Y": 0} and seen(other) == ["2"]


def test_held_state_outlives_the_worker_and_keeps_its_claim_to_a_slot(server):
    (worker,) = server.serve(HELD_STATE, rows=1)
    server.step(1, flags="start")
    worker.answer(row("OUT", 7))
    newcomer, last = server.step(2, flags="start"), server.step(1, flags="end")
    worker.die()
    assert "died while it ran the request" in last.error
    replacement = server.add_worker("model")
    assert replacement.batch is None
    server.step(1, flags="end")
    assert replacement.inputs[0]["IN"] == 7
    replacement.finish()
    replacement.finish()
    assert newcomer.result == {"Y": 0}


def test_a_sequence_with_no_instance_is_still_reaped(server):
    (worker,) = server.serve(HELD_STATE)
    server.open(worker, 1)
    worker.die()
    server.advance(IDLE_MS)
    assert server.open_sequences == 0


@pytest.mark.parametrize("ending", ["end", "idle"])
def test_a_retiring_instance_finishes_its_sequences_and_takes_no_more(server, ending):
    leaving, staying = server.serve(instances=2)
    server.open(leaving, 1)
    server.retire(leaving)
    server.open(staying, 2, 3)
    server.step(1)
    assert seen(leaving) == ["1"]
    leaving.finish()
    assert not leaving.is_stopped
    if ending == "end":
        server.step(1, flags="end")
        leaving.finish()
    else:
        server.advance(IDLE_MS)
    assert leaving.is_stopped and not staying.is_stopped


@pytest.mark.parametrize("version", [1, 2])
def test_after_a_reload_open_sequences_finish_on_the_old_revision(server, version):
    (old,) = server.serve()
    server.open(old, 1)
    (new,) = server.serve(version=version)
    server.step(2, flags="start")
    last = server.step(1, 5, "end")
    assert (seen(old), seen(new)) == (["1 end"], ["2 start"])
    old.finish()
    assert last.result == {"Y": 5} and old.is_stopped
    assert NO_START in server.step(1).error


def test_a_gateway_that_still_names_the_old_revision_reaches_a_new_sequence(server):
    (old,) = server.serve()
    server.open(old, 1)
    (new,) = server.serve()
    server.open(new, 2)
    call = server.step(9)  # refused, so it can be sent again
    call.responses.clear()
    call.job.request.sequence_id, call.job.request.revision = 2, old.pool.revision.id
    server.router.submit(call.job)
    server.settle()
    assert seen(new) == ["2"]


def test_starting_again_moves_a_sequence_to_the_new_revision(server):
    (old,) = server.serve()
    server.open(old, 1)
    (new,) = server.serve()
    server.step(1, flags="start")
    assert seen(new) == ["1 start"] and old.is_stopped


def test_a_request_must_suit_the_revision_that_its_sequence_is_on(server):
    (old,) = server.load("model", config(), tensors=TENSORS.replace("-1", "1"))
    server.open(old, 1)
    server.serve()
    assert "unexpected shape for input 'X'" in server.step(1, (1, 2)).error
    server.step(1)
    assert seen(old) == ["1"]


def test_versions_that_are_served_side_by_side_keep_their_sequences_apart(server):
    (first,) = server.serve()
    server.open(first, 1)
    server.load("model", config(), version=2, replaces=False)
    assert NO_START in server.step(1, version=2).error
    server.step(1, flags="start", version=2)
    server.step(1, version=1)
    assert seen(first) == ["1"]


def test_an_unloaded_model_runs_what_is_queued_and_does_not_wait_for_idle_sequences(server):
    (worker,) = server.serve(rows=1)
    server.open(worker, 1)
    queued = server.step(2, flags="start")
    server.revision("model").phase = Revision.PHASE_DRAINING
    server.publish()
    worker.finish()
    assert queued.result == {"Y": 0} and worker.is_stopped


def test_a_server_that_can_wait_no_longer_ends_everything(server):
    (worker,) = server.serve(ITERATIVE, rows=1)
    calls = [server.send("model", 0), server.send("model", 0)]
    server.revision("model").MergeFrom(
        Revision(phase=Revision.PHASE_DRAINING, failing=True, unready_reason="the server is stopping")
    )
    server.publish()
    worker.reschedule()
    assert all("the server is stopping" in call.error for call in calls) and worker.is_stopped


def test_an_ensembles_sequence_crosses_a_reload_of_its_step(server):
    (old,) = server.serve()
    step = 'model_name: "model" model_version: -1 input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }'
    server.load("whole", f"max_batch_size: 2 ensemble_scheduling {{ step {{ {step} }} }}")
    server.step(1, flags="start", model="whole")
    old.finish()
    server.serve()
    last = server.step(1, 4, "end", model="whole")
    assert seen(old) == ["1 end"]
    old.finish()
    assert last.result == {"Y": 4} and old.is_stopped


def test_a_passive_instance_gets_no_sequences(server):
    passive, active = server.load("model", config(rows=1), "passive: true", "")
    server.step(1, flags="start")
    server.step(2, flags="start")
    assert (seen(passive), seen(active)) == ([], ["1 start"])
