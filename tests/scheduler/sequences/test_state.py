"""Implicit state and iterative sequences."""

import numpy as np
import pytest

from tests.scheduler.sequences.stateful import HELD_STATE, ITERATIVE, NO_START, STATE, config, seen
from tests.scheduler.simulation import MS, TENSORS, row, values
from trimaran.model.errors import Code, Failure
from trimaran.model.request import Response, failed
from trimaran.wire.messages import Cancel, Credit


def test_the_output_state_is_the_next_input_and_the_client_never_sees_it(server):
    (worker,) = server.serve(HELD_STATE)
    first, _, _ = server.step(1, flags="start"), server.step(1), server.step(1, flags="start")
    assert worker.inputs[0]["IN"] == 0  # a variable dimension starts at 1
    assert worker.batch[0].outputs == ["Y", "OUT"]
    worker.answer(row("Y", 3), row("OUT", 4, 5))
    assert first.result == {"Y": 3}
    assert worker.inputs[0]["IN"] == [4, 5]
    worker.answer(row("OUT", 6))
    assert worker.inputs[0]["IN"] == 0


def test_the_initial_state_has_its_own_shape(server):
    (worker,) = server.serve(STATE % 'initial_state { name: "s" data_type: TYPE_INT32 dims: 3 zero_data: true }')
    server.step(1, flags="start")
    assert worker.inputs[0]["IN"] == [0, 0, 0]


@pytest.mark.parametrize(("wanted", "given"), [([], {"Y", "OUT"}), (["Y"], {"Y"}), (["OUT"], {"OUT"})])
def test_a_state_that_is_also_an_output_can_be_asked_for(server, wanted, given):
    tensors = TENSORS + 'output { name: "OUT" data_type: TYPE_INT32 dims: -1 }'
    (worker,) = server.load("model", config(HELD_STATE), tensors=tensors)
    call, _ = server.step(1, flags="start", outputs=wanted), server.step(1)
    worker.answer(*(row(name, 8) for name in worker.batch[0].outputs))
    assert set(call.result) == given
    assert worker.inputs[0]["IN"] == 8


@pytest.mark.parametrize(
    "respond",
    [
        lambda call: failed(call, Failure(Code.INTERNAL, "it broke")),
        lambda call: Response(call, [row("OUT", 1, dtype=np.float32)]),
        lambda call: Response(call, [row("OUT", [1])]),
    ],
    ids=["an error", "another type", "another rank"],
)
def test_a_failed_request_leaves_the_state_as_it_was(server, respond):
    (worker,) = server.serve(HELD_STATE)
    _, bad, _ = server.step(1, flags="start"), server.step(1), server.step(1)
    worker.answer(row("OUT", 7))
    worker.finish([respond(worker.batch[0].call)])
    assert bad.error == "it broke" or "its config says INT32[1,-1]" in bad.error
    assert worker.inputs[0]["IN"] == 7


def test_states_of_unequal_shape_do_not_share_a_batch(server):
    (worker,) = server.load("model", config("oldest {}", HELD_STATE), tensors=TENSORS.replace("-1", "1"))
    server.step(1, flags="start")
    server.step(1)
    server.step(2, flags="start")
    worker.answer(row("OUT", 1, 2))
    assert seen(worker) == ["2 start"]


def test_a_stream_keeps_its_turn_and_the_state_does_not_use_up_its_window(server):
    (worker,) = server.serve(HELD_STATE)
    first, _ = server.step(1, flags="start"), server.step(1)
    call = worker.batch[0].call
    worker.finish([])
    worker.respond(Response(call, [row("Y", 1), row("OUT", 2, 3)], final=False))
    assert worker.batch is None
    assert values(first.responses[0].outputs) == {"Y": 1}
    assert worker.side_messages == [Credit(call, 8)]
    worker.respond(Response(call, None))
    assert worker.inputs[0]["IN"] == [2, 3]


@pytest.mark.parametrize(("id_type", "ids"), [("UINT64", [1, 2]), ("STRING", [b"1", b"2"])])
def test_new_requests_join_those_that_are_iterating(server, id_type, ids):
    (worker,) = server.serve(ITERATIVE, id_type=id_type)
    long = server.send("model", 5)
    short = server.send("model", 6)
    worker.reschedule()
    assert seen(worker) == [f"{ids[0]}", f"{ids[1]} start"]
    assert [request.sequence_start for request in worker.batch] == [False, True]
    server.advance(3)
    worker.finish(rescheduled=[worker.batch[0].call])
    assert short.result == {"Y": 6} and not long.has_ended
    worker.finish()
    assert long.result == {"Y": 5}
    assert (server.open_sequences, worker.pool.pending) == (0, 0)
    assert (worker.pool.statistics.queue_ns, worker.pool.statistics.request_ns) == (0, 6 * MS)


def test_an_iterative_request_may_bring_its_own_id_and_is_a_whole_sequence(server):
    (worker,) = server.serve(ITERATIVE)
    assert NO_START in server.step(1).error
    server.step(1, flags="start end")
    server.send("model", 0)
    worker.reschedule()
    assert seen(worker) == ["1 end", "2 start"]
    assert NO_START in server.step(2).error


def iterating_between_turns(server):
    """A request that has been rescheduled, while its instance runs one of another shape."""
    (worker,) = server.serve(ITERATIVE)
    call, _ = server.send("model", 1), server.send("model", (2, 2))
    worker.reschedule()
    assert seen(worker) == ["idle", "2 start"]
    return worker, call, call.job.request.call


def test_credit_reaches_a_stream_between_its_turns(server):
    worker, call, number = iterating_between_turns(server)
    call.job.credit(99)
    assert worker.side_messages == [Credit(number, 99)]


def test_a_request_may_end_between_its_turns(server):
    worker, call, number = iterating_between_turns(server)
    worker.respond(Response(number, [row("Y", 4)]))
    worker.finish()
    assert (call.result, worker.batch, worker.pool.pending) == ({"Y": 4}, None, 0)


def test_a_cancelled_request_still_gets_a_turn_to_clean_up(server):
    worker, call, number = iterating_between_turns(server)
    call.cancel()
    assert worker.side_messages == [Cancel(number)]
    worker.finish()
    assert seen(worker) == ["1"]
    worker.finish()
    assert (call.error, worker.batch, server.open_sequences) == ("Request was cancelled", None, 0)


def test_a_request_between_its_turns_dies_with_its_worker(server):
    worker, call, _ = iterating_between_turns(server)
    worker.die()
    assert "died" in call.error
    assert (server.open_sequences, worker.pool.pending) == (0, 0)
