"""What a model.py sees, what it may return, how it fails, and its calls to other models."""

from tests.differential.cases.inference import ask, sees
from tests.differential.harness.answers import Refusal, Success, invalid
from tests.differential.harness.grpc_calls import GRPC
from tests.differential.harness.http_calls import HTTP
from tests.differential.harness.steps import table
from tests.differential.harness.tensors import int32
from tests.differential.setups import SERVING

CODES = ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"]


def quirk(api, name, **options):
    return ask(api, name, model="quirks", **options)


def through(api, model, data, **options):
    return api.infer("caller", int32(data), parameters={"model": model, **options})


@table(SERVING, HTTP)
def a_model_sees(api):
    return {
        "its arguments": ask(api, "args"),
        "its config": ask(api, "config"),
        "its files": sees(ask(api, "files"), True),
        "the request's id": sees(ask(api, "id", id="r1"), "r1"),
        "no id": sees(ask(api, "id"), ""),
        "every output as requested": sees(ask(api, "outputs"), ["REPORT", "UNUSED"]),
        "the outputs requested": sees(ask(api, "outputs", outputs={"REPORT": {}}), ["REPORT"]),
        "no cancellation": sees(ask(api, "cancelled"), False),
        "warm-up requests first": sees(ask(api, "first questions"), ["", "", "warm"]),
    }


@table(SERVING, HTTP, GRPC, edges=True)
def a_model_returns(api):
    return {
        "a strided view": quirk(api, "strided").gives(Y=[0, 2, 4]),
        "a shape unlike its config": quirk(api, "transposed").gives(Y=[0, 3, 1, 4, 2, 5]),
        "an empty tensor": quirk(api, "empty").gives(Y=[]),
        "a type unlike its config": quirk(api, "other type").holds({"outputs": [{"datatype": "FP64"}]}),
        "no outputs": quirk(api, "no outputs").gives(),
        "not the requested output": quirk(api, "strided", outputs={"WORDS": {}}).gives(),
        "an unlisted output": quirk(api, "extra output").gives(Y=[0, 1, 2, 3, 4, 5]),
        "outputs in its own order": quirk(api, "other order").holds({"outputs": [{"name": "WORDS"}, {"name": "Y"}]}),
        "str objects": quirk(api, "str objects").gives(WORDS=["é", ""]),
        "fixed-width bytes": quirk(api, "fixed-width bytes").gives(WORDS=["a", "bcd"]),
        "a DLPack capsule": quirk(api, "dlpack capsule").gives(Y=[0, 1, 2, 3, 4, 5]),
        "an array through DLPack": quirk(api, "dlpack array").ours_only(
            "the model's process dies in Triton 2.51", Success({"Y": [0, 1, 2, 3, 4, 5]})
        ),
    }


@table(SERVING, HTTP, GRPC, edges=True)
def a_model_fails(api):
    return {
        **{f"with code {code}": quirk(api, code).refused("it went wrong") for code in CODES},
        "with no code": quirk(api, "error").refused("it went wrong", status="INTERNAL"),
        "in many scripts": quirk(api, "error in many scripts").refused('100% "échec" 失败\nnext line'),
        "by raising": quirk(api, "raise").refused("ValueError: it blew up"),
        "by raising, which names the instance": quirk(api, "raise").refused(
            "Failed to process the request(s) for model"
        ),
        "by raising the backend's exception": quirk(api, "model exception").refused("it gave up"),
        "by returning no list": quirk(api, "no list").refused("Expected a list in the execute return"),
        "by returning too few responses": quirk(api, "too few responses").refused(
            "Number of InferenceResponse objects"
        ),
        "by returning something else": quirk(api, "not a response").refused("Expected an 'InferenceResponse' object"),
        "and then serves again": [quirk(api, "raise").refused("it blew up"), quirk(api, "empty").gives(Y=[])],
    }


@table(SERVING, HTTP)
def a_model_calls(api):
    return {
        "a model": through(api, "double", [1, 2]).gives(Y=[2, 4]),
        "a version": through(api, "double", [1], version=1).gives(Y=[2]),
        "an ensemble": through(api, "nested", [1]).gives(Y=[8]),
        "twice at once": through(api, "double", [3], how="async").ours_only(
            "Triton 2.51 often crashes on a busy machine", Success(outputs={"Y": [6, 6]})
        ),
        "a decoupled model": through(api, "repeat", [1, 2, 3], how="decoupled").gives(Y=[1, 2, 3]),
        "a decoupled model, awaiting it": through(api, "repeat", [1, 2], how="async decoupled").gives(Y=[1, 2]),
    }


@table(SERVING, HTTP, edges=True)
def a_model_miscalls(api):
    def fails(call, phrase, status="INVALID_ARGUMENT"):
        return call.differs("Triton 2.51 turns the code of a call's error into INTERNAL", Refusal((phrase,), status))

    return {
        "an unknown model": fails(through(api, "absent", [1]), "Model 'absent' is not ready", "NOT_FOUND"),
        "an unknown version": fails(through(api, "double", [1], version=9), "Model 'double' is not ready", "NOT_FOUND"),
        "with the wrong datatype": fails(through(api, "vector", [1], output="X"), "data-type is 'INT32'"),
        "for an unknown output": fails(through(api, "double", [1], output="Z"), "unexpected inference output 'Z'"),
        "a model that refuses": fails(through(api, "double", [-1]), "negative number"),
        "a model that raises": through(api, "double", [13]).refused("unlucky number"),
        "a decoupled model as an ordinary one": fails(through(api, "repeat", [1]), "decoupled"),
        "an ordinary model as a decoupled one": through(api, "double", [1], how="decoupled").gives(Y=[2]),
        "a decoupled model that stays silent": through(api, "repeat", [], how="decoupled").gives(Y=[]),
        "a decoupled model that fails midway": through(api, "repeat", [1, -1], how="decoupled").ours_only(
            "Triton 2.51 never answers", invalid("negative element")
        ),
    }
