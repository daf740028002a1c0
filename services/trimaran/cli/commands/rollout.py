"""Show and steer how a model's traffic is shared between its versions."""

import argparse
import json
import math
import time

from trimaran.cli import operator
from trimaran.host.terminal import printable
from trimaran.model.errors import invalid
from trimaran.wire.proto.control_pb2 import RolloutRequest, RolloutStatus

_ACTIONS = {
    "show": RolloutRequest.ACTION_SHOW,
    "start": RolloutRequest.ACTION_START,
    "promote": RolloutRequest.ACTION_PROMOTE,
    "abort": RolloutRequest.ACTION_ABORT,
    "weights": RolloutRequest.ACTION_WEIGH,
}
_POLL_S = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "action",
        nargs="?",
        choices=_ACTIONS,
        default="show",
        help="start loads the model's files, even those that were rolled back; promote and abort end its canary; "
        "weights sets them (default: show)",
    )
    parser.add_argument(
        "weights",
        nargs="*",
        type=_weight,
        metavar="VERSION=WEIGHT",
        help="such as 1=90 2=10; with none, trimaran.yaml decides again",
    )
    parser.add_argument(
        "--wait", action="store_true", help="follow the canary to its end, and exit with 1 if it is rolled back"
    )
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")
    operator.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    weights = dict(arguments.weights)
    if weights and arguments.action != "weights":
        raise invalid(f"'{arguments.action}' takes no weights; write: trimaran rollout MODEL weights 1=90 2=10")
    if len(weights) < len(arguments.weights):
        raise invalid("a version has two weights; give it one")
    model = arguments.model.encode(errors="backslashreplace").decode()
    request = RolloutRequest(model=model, action=_ACTIONS[arguments.action], weights=weights)
    status: RolloutStatus = operator.call(arguments, "Rollout", request)
    shown_step = 0
    while arguments.wait and status.state == "running":
        if status.step != shown_step and not arguments.json:
            print(_canary_line(status), flush=True)
        shown_step = status.step
        time.sleep(_POLL_S)
        status = operator.call(arguments, "Rollout", RolloutRequest(model=model))
    print(_as_json(status) if arguments.json else _as_text(status))
    return int(arguments.wait and status.state == "rolled back")


def _as_text(status: RolloutStatus) -> str:
    lines = ["VERSION  ROLE     TRAFFIC"]
    lines += [f"{each.version:<8} {each.role:<8} {each.share * 100:.3g}%" for each in status.versions]
    if status.has_operator_weights:
        lines.append("The weights were set with `trimaran rollout`, and override trimaran.yaml.")
    if status.state:
        lines.append(_canary_line(status))
    return "\n".join(lines)


def _canary_line(status: RolloutStatus) -> str:
    state = f"at step {status.step} of {status.steps}" if status.state == "running" else status.state
    return f"Canary {state}: {printable(status.detail)}"


def _as_json(status: RolloutStatus) -> str:
    canary = {"state": status.state, "detail": status.detail, "step": status.step, "steps": status.steps}
    document = {
        "versions": [{"version": each.version, "role": each.role, "share": each.share} for each in status.versions],
        "has_operator_weights": status.has_operator_weights,
        "canary": canary if status.state else None,
    }
    return json.dumps(document, indent=2)


def _weight(text: str) -> tuple[int, float]:
    version, _, weight = text.partition("=")
    try:
        pair = int(version), float(weight.removesuffix("%"))
    except ValueError:
        pair = -1, 0
    if not (0 <= pair[0] < 2**63 and 0 <= pair[1] < math.inf):
        raise argparse.ArgumentTypeError(f"expected a version and its weight, such as 2=10, not '{text}'")
    return pair
