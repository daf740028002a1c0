"""The worker's and the scheduler's halves of implicit state, together."""

from copy import copy

import numpy as np
import pytest
from google.protobuf import text_format

from trimaran.model.request import Request, Response
from trimaran.model.tensor import from_array, pack_strings, to_array
from trimaran.scheduler.sequences.state import ImplicitState
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig
from trimaran.worker.sequence_state import StatesInPlace, read_initial_states


def config(state, more=""):
    text = f'sequence_batching {{ state {{ input_name: "IN" output_name: "OUT" dims: -1 {state} }} }} {more}'
    return text_format.Parse(text, ModelConfig())


class InPlace:
    def __init__(self, more=""):
        model = config("data_type: TYPE_INT32 use_same_buffer_for_input_output: true", more)
        self.scheduler, self.worker = ImplicitState(model), StatesInPlace.if_needed(config_to_dict(model))
        self.scheduler.fill_initial({})

    def start(self):
        return self.scheduler.initial.copy()

    def step(self, state, slot, new_state):
        """Returns the state that the model got."""
        inputs = list(map(copy, self.scheduler.inputs(state, slot)))
        self.worker.redeem([request := Request(inputs, [], call=1, sequence_id=1)])
        (given,) = request.inputs
        self.scheduler.keep(state, self.worker.keep(Response(1, [from_array("OUT", new_state)])), [])
        return to_array(given).tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 10_000])
def test_each_slots_state_comes_back_though_only_a_ticket_travels(size):
    model = InPlace()
    states = [model.start(), model.start()]
    for step in range(3):
        for slot, state in enumerate(states):
            array = np.full(size, 10 * slot + step + 1, np.int32)
            assert model.step(state, slot, array) == ([10 * slot + step] * size if step else [0])
            array[:] = -1  # the model's own buffer
            assert len(state["OUT"].data) <= 8


def test_an_output_that_the_scheduler_refuses_does_not_become_the_state():
    model = InPlace()
    state = model.start()
    model.step(state, 0, np.arange(3, dtype=np.int32))
    for _ in range(3):
        assert model.step(state, 0, np.ones(3, np.float32)) == [0, 1, 2]


def test_the_worker_keeps_no_more_than_two_states_for_a_slot():
    model = InPlace()
    for _ in range(3):
        state = model.start()
        for _ in range(5):
            model.step(state, 0, np.arange(3, dtype=np.int32))
    assert sum(map(len, model.worker._kept.values())) == 2


def test_a_state_that_clients_may_ask_for_travels():
    model = InPlace('output { name: "OUT" }')
    state = model.start()
    model.step(state, 0, np.arange(3, dtype=np.int32))
    assert to_array(state["OUT"]).tolist() == [0, 1, 2]


def test_an_initial_state_of_strings_takes_what_it_needs_of_its_file(tmp_path):
    (tmp_path / "initial_state").mkdir()
    (tmp_path / "initial_state/words").write_bytes(pack_strings([b"one", b"two"]) + b"\xff")
    model = config('data_type: TYPE_STRING initial_state { dims: 2 data_file: "words" }')
    state = ImplicitState(model)
    state.fill_initial(read_initial_states(config_to_dict(model), tmp_path))
    assert to_array(state.initial["OUT"]).tolist() == [b"one", b"two"]
