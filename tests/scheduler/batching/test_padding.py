"""Which lengths share a batch."""

import random

from tests.scheduler.batching.simulation import PADDED, Simulation, encoder_cost_ms, length_of
from trimaran.model.errors import Code
from trimaran.model.tensor import Tensor

LATER_MS = 10_000


def warmed(cost_ms, config="", **options):
    simulation = Simulation(config, cost_ms=cost_ms, padding=PADDED, **options)
    for turn, length in enumerate([8, 16, 32, 64] * 4):
        simulation.arrive(100 * turn, length=length)
    simulation.run().sent.clear()
    return simulation


def batched_lengths(simulation, lengths):
    for length in lengths:
        simulation.arrive(LATER_MS, length=length)
    return [list(map(length_of, jobs)) for jobs in simulation.run().batches]


def test_only_similar_lengths_mix_where_padding_is_dear():
    assert batched_lengths(warmed(encoder_cost_ms), [10, 100, 12, 98, 9]) == [[10, 12, 9], [100, 98]]


def test_all_lengths_mix_where_a_batch_costs_the_same_whatever_its_size():
    assert batched_lengths(warmed(lambda *_: 10), [10, 100, 12, 98, 9]) == [[10, 100, 12, 98, 9]]


def test_a_huge_request_is_never_the_length_of_small_ones():
    assert batched_lengths(warmed(lambda *_: 10), [10, 10**7, 12]) == [[10, 12], [10**7]]


def test_the_oldest_goes_first_however_odd_its_length():
    assert batched_lengths(warmed(encoder_cost_ms), [500] + [10] * 8) == [[500], [10] * 8]


def test_equal_lengths_go_in_order_of_arrival():
    simulation = warmed(encoder_cost_ms)
    jobs = simulation.arrive_many(LATER_MS, 12, length=5)
    assert simulation.run().batches == [jobs[:8], jobs[8:]]


def test_empty_inputs_batch():
    assert batched_lengths(warmed(encoder_cost_ms), [0, 0]) == [[0, 0]]


def test_the_queue_delay_still_applies():
    simulation = warmed(encoder_cost_ms, "dynamic_batching { max_queue_delay_microseconds: 5000 }")
    simulation.arrive(LATER_MS, length=10)
    simulation.arrive(LATER_MS + 2, length=11)
    assert simulation.run().timeline == [(LATER_MS + 5, 2, "delay")]


def test_a_full_batch_of_mixed_lengths_does_not_wait_out_the_delay():
    simulation = warmed(encoder_cost_ms, "dynamic_batching { max_queue_delay_microseconds: 5000 }")
    batched_lengths(simulation, [10, 100] * 4)
    assert simulation.timeline[0] == (LATER_MS, 4, "no_matching_shape")


def test_other_dimensions_must_still_match():
    simulation = warmed(lambda *_: 10, inputs='input { name: "X" dims: [-1, -1] }')
    first, odd, third = (
        simulation.arrive(LATER_MS, inputs=[Tensor("X", "INT8", shape, b"")])
        for shape in [(1, 5, 2), (1, 5, 3), (1, 6, 2)]
    )
    assert simulation.run().batches == [[first, third], [odd]]


def test_inputs_of_unequal_length_in_one_request_are_refused():
    simulation = Simulation(
        inputs='input [{ name: "X" dims: [-1] }, { name: "Y" dims: [-1] }]', padding={"inputs": {"X": {}, "Y": {}}}
    )
    job = simulation.arrive(0, inputs=[Tensor("X", "INT8", (1, 5), b""), Tensor("Y", "INT8", (1, 7), b"")])
    failure = simulation.run().endings[job].failure
    assert failure.code == Code.INVALID_ARGUMENT
    assert "'X' has 5, 'Y' has 7" in failure.message


def test_padding_beats_both_equal_shapes_and_padding_everything():
    def finish_ms(**settings):
        simulation = Simulation("dynamic_batching {}", max_rows=32, instances=2, cost_ms=encoder_cost_ms, **settings)
        chance, left = random.Random(0), iter(range(1000))

        def ask_again(_job=None):
            if next(left, None) is not None:
                simulation.arrive(simulation.now_ms + chance.random(), length=chance.randint(5, 40))

        simulation.on_answer = ask_again
        for _ in range(16):
            ask_again()
        return simulation.run().now_ms

    ragged = 'input { name: "X" dims: [-1] allow_ragged_batch: true }'  # costed at the longest length
    assert finish_ms(padding=PADDED) < 0.87 * min(finish_ms(), finish_ms(inputs=ragged))
