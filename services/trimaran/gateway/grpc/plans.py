"""Recognises a ModelInferRequest that differs from an earlier one only in its id and its raw contents."""

from typing import NamedTuple

from trimaran.gateway.grpc.bulk import split
from trimaran.gateway.plans import LARGEST_KEPT_HEAD_BYTES, Memo, Plan
from trimaran.model.request import Request
from trimaran.wire.proto.inference_pb2 import ModelInferRequest


class Known(NamedTuple):
    spelling: tuple[str, str]  # the model's name and version
    plan: Plan
    gaps: list[tuple[bytes, int]]  # what follows the id and each content, and where
    id_span: slice | None


class GrpcPlans:
    """The head of a message is all that comes before its id or, if it has none, its first content."""

    def __init__(self) -> None:
        self._head_sizes: Memo[int, int] = Memo()  # by the message's size
        self._known: Memo[tuple[bytes, int], Known] = Memo()  # by the head and that size

    def find(self, message: bytes | memoryview) -> Known | None:
        size_bytes = len(message)
        head = message[: self._head_sizes.get(size_bytes, 0)]
        known = self._known.get((head if type(head) is bytes else bytes(head), size_bytes))
        if known:
            for gap, start in known.gaps:
                if message[start : start + len(gap)] != gap:
                    return None
            if known.id_span and not bytes(message[known.id_span]).isascii():  # protobuf judges any other
                return None
        return known

    def learn(self, message: bytes | memoryview, parsed: ModelInferRequest, request: Request) -> None:
        """`request` is what was read from the message, which has no parameters."""
        if not request.inputs or any(tensor.datatype == "BYTES" for tensor in request.inputs):
            return  # text seldom has the same length twice
        others, spans = split(message) or (b"", [])
        sizes = [end - start for start, end in spans]
        if (
            sizes != [len(tensor.data) for tensor in request.inputs]
            or len(message) - sum(sizes) > LARGEST_KEPT_HEAD_BYTES
        ):
            return
        if any(entry.parameters or entry.HasField("contents") for entry in parsed.inputs):
            return
        plan, id_span = Plan(request, [start for start, _ in spans]), None
        if parsed.id:
            if not (id_span := _find_id(message, others, parsed)):
                return
            spans.insert(0, (id_span.start, id_span.stop))
        starts = [start for start, _ in spans]
        following = zip(spans, [*starts[1:], len(message)], strict=True)
        gaps = [(bytes(message[end:next_start]), end) for (_, end), next_start in following if next_start > end]
        known = Known((parsed.model_name, parsed.model_version), plan, gaps, id_span)
        self._head_sizes.keep(len(message), starts[0])
        self._known.keep((bytes(message[: starts[0]]), len(message)), known)


def _find_id(message: bytes | memoryview, others: bytes, parsed: ModelInferRequest) -> slice | None:
    """None unless it is where every protobuf library writes it, and only there."""
    usual = ModelInferRequest(model_name=parsed.model_name, model_version=parsed.model_version, id=parsed.id)
    start = usual.SerializeToString()
    if message[: len(start)] != start or ModelInferRequest.FromString(others[len(start) :]).id:
        return None
    return slice(len(start) - len(parsed.id.encode()), len(start))
