"""A request that is recognised is read exactly as one that is parsed."""

import random

import pytest

from trimaran.gateway.grpc.plans import GrpcPlans
from trimaran.gateway.plans import Memo, Plan
from trimaran.model.errors import ServingError
from trimaran.model.request import Request
from trimaran.model.signature import Signature
from trimaran.model.tensor import Tensor, pack_strings
from trimaran.wire.proto.inference_pb2 import ModelInferRequest


def signature(datatype="TYPE_INT32", dims=(-1,)):
    inputs = [{"name": name, "data_type": datatype, "dims": dims} for name in "AB"]
    return Signature({"name": "m", "max_batch_size": 0, "input": inputs, "output": []})


def message(first, second):
    inputs = [
        {"name": name, "datatype": "INT32", "shape": [len(data) // 4]} for name, data in (("A", first), ("B", second))
    ]
    return ModelInferRequest(model_name="m", inputs=inputs, raw_input_contents=[first, second]).SerializeToString()


def read(encoded):
    parsed = ModelInferRequest.FromString(encoded)
    pairs = zip(parsed.inputs, parsed.raw_input_contents, strict=True)
    return parsed, Request([Tensor(each.name, each.datatype, tuple(each.shape), data) for each, data in pairs], [])


def learnt(encoded):
    plans = GrpcPlans()
    plans.learn(encoded, *read(encoded))
    return plans


@pytest.mark.parametrize("sizes", [(8, 8), (0, 4), (400, 40_000)])
def test_a_recognised_message_gives_its_own_values(sizes):
    plans, model, rng = learnt(message(*map(bytes, sizes))), signature(), random.Random(1)
    for _ in range(3):
        values = [rng.randbytes(size) for size in sizes]
        request = plans.find(message(*values)).plan.fill(message(*values), model)
        assert [bytes(tensor.data) for tensor in request.inputs] == values
        assert request.size_bytes == sum(sizes)


def test_a_message_that_differs_anywhere_but_in_its_values_is_not_recognised():
    original = message(b"aaaa", b"bbbbbbbb")
    plans = learnt(original)
    values = {*range(len(original) - 8, len(original)), *range(len(original) - 14, len(original) - 10)}
    changed = [original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :] for at in range(len(original))]
    assert {at for at, each in enumerate(changed) if plans.find(each)} == values
    assert not plans.find(original + b"\0")


def test_a_plan_is_checked_again_by_another_revision():
    encoded = message(bytes(8), bytes(8))
    plan = learnt(encoded).find(encoded).plan
    plan.fill(encoded, signature())
    for _ in range(2):
        with pytest.raises(ServingError, match="unexpected shape"):
            plan.fill(encoded, signature(dims=(3,)))


def test_strings_are_checked_every_time():
    good, model = pack_strings([b"text"]), signature("TYPE_STRING")
    plan = Plan(Request([Tensor(name, "BYTES", (1,), good) for name in "AB"], []), [0, len(good)])
    plan.fill(good + good, model)
    with pytest.raises(ServingError):
        plan.fill(good + b"\xff" * len(good), model)


def test_a_memo_is_bounded():
    memo = Memo()
    for key in range(5000):
        memo.keep(key, key)
    assert len(memo) <= 1024
    assert memo[4999] == 4999


def labelled(label, name="m"):
    parsed = ModelInferRequest.FromString(message(b"aaaa", b"bbbb"))
    parsed.model_name, parsed.id = name, label
    return parsed.SerializeToString()


def test_a_message_with_another_id_is_recognised():
    plans, other = learnt(labelled("17")), labelled("42")
    known = plans.find(other)
    assert other[known.id_span] == b"42"
    assert [tensor.data for tensor in known.plan.fill(other, signature()).inputs] == [b"aaaa", b"bbbb"]
    assert not plans.find(labelled("é"))
    assert not plans.find(labelled("4", "mm"))


def test_a_message_that_states_its_id_twice_is_not_learnt():
    twice = labelled("17") + ModelInferRequest(id="17").SerializeToString()
    assert not learnt(twice).find(twice)
