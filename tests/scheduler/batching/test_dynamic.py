"""Triton's dynamic batcher. A batch takes 10 ms and holds 8 rows, unless a test says otherwise."""

import pytest

from tests.scheduler.batching.simulation import Simulation
from trimaran.model.tensor import Tensor


def dynamic(fields="", **options):
    return Simulation(f"dynamic_batching {{ {fields} }}", **options)


DELAY_5_MS = "max_queue_delay_microseconds: 5000"


@pytest.mark.parametrize("config, max_rows", [("", 8), ("dynamic_batching {}", 0)])
def test_without_batching_requests_go_one_at_a_time(config, max_rows):
    simulation = Simulation(config, max_rows=max_rows)
    jobs = simulation.arrive_many(0, 3)
    assert simulation.run().batches == [[job] for job in jobs]


def test_with_no_delay_all_that_waits_goes_when_an_instance_is_free():
    simulation = dynamic()
    for at_ms in (0, 1, 2, 3):
        simulation.arrive(at_ms)
    assert simulation.run().timeline == [(0, 1, "instance_free"), (10, 3, "instance_free")]


def test_sizes_count_rows_and_a_smaller_request_does_not_overtake():
    simulation = dynamic()
    first, second, third, fourth = (simulation.arrive(0, rows) for rows in (3, 3, 3, 1))
    assert simulation.run().batches == [[first, second], [third, fourth]]
    assert simulation.timeline == [(0, 6, "full"), (10, 4, "instance_free")]


def test_the_delay_is_counted_from_the_oldest_request_even_on_an_idle_instance():
    simulation = dynamic(DELAY_5_MS)
    simulation.arrive(1)
    simulation.arrive(4)
    assert simulation.run().timeline == [(6, 2, "delay")]


def test_a_full_batch_does_not_wait():
    simulation = dynamic(DELAY_5_MS)
    simulation.arrive_many(0, 7)
    simulation.arrive_many(1, 2)
    assert simulation.run().timeline == [(1, 8, "full"), (11, 1, "delay")]


def test_a_batch_that_the_next_request_would_overfill_does_not_wait():
    simulation = dynamic(DELAY_5_MS)
    simulation.arrive(0, 5)
    simulation.arrive(1, 5)
    assert simulation.run().timeline[0] == (1, 5, "full")


def test_a_preferred_size_goes_at_once():
    simulation = dynamic(f"{DELAY_5_MS} preferred_batch_size: [2, 4]")
    simulation.arrive(0)
    simulation.arrive(1)
    assert simulation.run().timeline == [(1, 2, "preferred")]


def test_the_largest_preferred_size_is_chosen():
    simulation = dynamic(f"{DELAY_5_MS} preferred_batch_size: [2, 4]", instances=2)
    simulation.arrive_many(0, 5)
    assert simulation.run().timeline == [(0, 4, "preferred"), (5, 1, "delay")]


def test_after_the_delay_all_that_fits_goes():
    simulation = dynamic(f"{DELAY_5_MS} preferred_batch_size: [2]")
    simulation.arrive_many(0, 2)
    simulation.arrive_many(1, 5)
    assert [rows for _, rows, _ in simulation.run().timeline] == [2, 5]


def test_a_batch_past_every_preferred_size_does_not_wait():
    simulation = dynamic(f"{DELAY_5_MS} preferred_batch_size: [2]")
    simulation.arrive(0, 3)
    assert simulation.run().timeline == [(0, 3, "preferred")]


def test_every_free_instance_draws_from_the_one_queue():
    simulation = dynamic(instances=3)
    simulation.arrive_many(0, 20)
    assert simulation.run().timeline == [(0, 8, "full"), (0, 8, "full"), (0, 4, "instance_free")]


def test_cancelling_the_oldest_request_restarts_the_delay_from_the_next():
    simulation = dynamic(DELAY_5_MS)
    cancelled, kept = simulation.arrive(0), simulation.arrive(2)
    simulation.at(3, lambda: simulation.cancel(cancelled))
    assert simulation.run().batches == [[kept]]
    assert simulation.sent[0].at_ms == 7


def test_an_odd_shape_does_not_end_the_batch():
    simulation = dynamic()
    first, odd, third = (simulation.arrive(0, length=length) for length in (3, 4, 3))
    assert simulation.run().batches == [[first, third], [odd]]
    assert simulation.sent[0].reason == "no_matching_shape"


def test_a_full_batch_of_another_shape_does_not_wait_behind_the_delay():
    simulation = dynamic(DELAY_5_MS, instances=2)
    simulation.arrive(0, length=1)
    simulation.arrive_many(1, 8, length=2)
    assert simulation.run().timeline == [(1, 8, "full"), (5, 1, "delay")]


def test_a_rare_shape_is_not_starved_by_a_common_one():
    simulation = dynamic(DELAY_5_MS)
    rare = simulation.arrive(0, length=1)
    simulation.arrive_many(0, 80, length=2)
    assert simulation.run().batches[1] == [rare]


def test_ragged_inputs_batch_whatever_their_shapes():
    simulation = dynamic(inputs='input { name: "X" data_type: TYPE_INT8 dims: [-1] allow_ragged_batch: true }')
    jobs = [simulation.arrive(0, length=length) for length in (1, 2, 3)]
    assert simulation.run().batches == [jobs]


@pytest.mark.parametrize(
    "flag, other",
    [("optional", []), ("is_shape_tensor", [Tensor("Y", "INT8", (1, 1), b"\2")])],
)
def test_optional_inputs_and_shape_tensors_must_match(flag, other):
    simulation = dynamic(inputs=f'input [{{ name: "X" dims: [1] }}, {{ name: "Y" dims: [1] {flag}: true }}]')
    x, y = Tensor("X", "INT8", (1, 1), b"\0"), Tensor("Y", "INT8", (1, 1), b"\1")
    first, odd, reordered = (simulation.arrive(0, inputs=inputs) for inputs in ([x, y], [x, *other], [y, x]))
    assert simulation.run().batches == [[first, reordered], [odd]]
