"""Ensembles of ordinary models. Those with a decoupled step are with the streams."""

from tests.differential.cases.inference import ask, sees
from tests.differential.harness.answers import Success
from tests.differential.harness.grpc_calls import GRPC
from tests.differential.harness.http_calls import HTTP
from tests.differential.harness.steps import any_order, table
from tests.differential.harness.tensors import fp32, int32
from tests.differential.setups import SERVING

ONE = int32([1])


@table(SERVING, HTTP, GRPC)
def ensembles(api):
    return {
        "a chain": api.infer("chain", int32([1, 2]), id="r1").gives(Y=[4, 8]),
        "nested": api.infer("nested", ONE).gives(Y=[8]),
        "fan-out": any_order(api.infer("forked", ONE)).gives(TWICE=[2], FOUR_TIMES=[4]),
        "fan-in, with an output that a step also reads": any_order(api.infer("diamond", ONE)).gives(LEFT=[2], Y=[8]),
        "an optional input given": api.infer("shifted", ONE, int32([10], "OFFSET")).gives(Y=[12]),
        "an optional input left out": api.infer("shifted", ONE).gives(Y=[2]),
        "a batch": api.infer("batched", fp32([[1, 2], [3, 4]])).gives(Y=[1, 2, 3, 4]),
        "a step sees the request's id": sees(ask(api, "id", model="relayed", id="r1"), "r1"),
    }


@table(SERVING, HTTP, GRPC, edges=True)
def ensemble_edges(api):
    empty = api.infer("chain", int32([]))
    return {
        "a zero-size tensor": [
            empty.viewed(lambda body: body | {"parameters": None}).gives(Y=[]),
            empty.viewed(lambda body: sorted(body.get("parameters", ()))).differs(
                "Triton leaves out the parameters that its ensembles' other responses have",
                Success(body=["sequence_end", "sequence_id", "sequence_start"]),
            ),
        ],
        "outputs in the config's order": api.infer("forked", ONE).differs(
            "Triton's order is that of a hash table",
            Success(body={"outputs": [{"name": "TWICE"}, {"name": "FOUR_TIMES"}]}),
        ),
        "only the last output": api.infer("diamond", ONE, outputs={"Y": {}}).differs(
            "Triton reports a deadlock", Success({"Y": [8]})
        ),
        "only one branch": api.infer("forked", ONE, outputs={"TWICE": {}}).gives(TWICE=[2]),
        "a step refuses": api.infer("chain", int32([-1])).refused("in ensemble 'chain', negative number"),
        "a step raises": api.infer("chain", int32([13])).refused("unlucky number", status="INTERNAL"),
        "a nested step refuses": api.infer("nested", int32([-1])).refused(
            "in ensemble 'nested', in ensemble 'chain', negative number"
        ),
        "every branch refuses": api.infer("forked", int32([-1])).refused("negative number"),
        "a missing input": api.infer("chain").refused("expected 1 inputs but got 0 inputs for model 'chain'"),
        "an inner tensor as output": api.infer("chain", ONE, outputs={"half": {}}).refused(
            "unexpected inference output 'half' for model 'chain'"
        ),
        "a batch too large": api.infer("batched", fp32([[1, 2]] * 5)).refused("batch-size must be <= 4 for 'batched'"),
        "a decoupled step without a stream": api.infer("streamed", ONE).refused("decoupled transaction policy"),
    }
