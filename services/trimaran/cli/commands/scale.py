"""`trimaran scale`: sets how many instances of a model run."""

import argparse

from trimaran.cli import operator
from trimaran.host.terminal import printable
from trimaran.model.errors import invalid
from trimaran.wire.proto.control_pb2 import ScaleRequest, ScaleResponse

_AUTO = "auto"
_MAX_INSTANCES = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "count",
        metavar=f"N|{_AUTO}",
        help="the instances of each version across the cluster, which also pauses autoscaling; "
        f"0 stops them until the next request; {_AUTO} leaves it to the model's own files again",
    )
    operator.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    model, count = printable(arguments.model), _parse_count(arguments.count)
    response: ScaleResponse = operator.call(arguments, "Scale", ScaleRequest(model=model, instances=count))
    if count == 0:
        remark = "; its next request starts it again"
    elif count is None:
        remark = ", and is autoscaled" if response.is_autoscaled else ", as its config says"
    else:
        remark = f"; autoscaling is paused until `trimaran scale {model} {_AUTO}`" if response.is_autoscaled else ""
    print(f"'{model}' has {response.instances} instance{'' if response.instances == 1 else 's'}{remark}")
    return 0


def _parse_count(text: str) -> int | None:
    word = text.strip().lower()
    if word == _AUTO:
        return None
    if not (word.isascii() and word.isdigit() and len(word) < 10 and int(word) <= _MAX_INSTANCES):
        raise invalid(printable(f"expected a count from 0 to {_MAX_INSTANCES}, or {_AUTO}, but got '{text}'"))
    return int(word)
