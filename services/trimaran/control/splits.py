"""A model's split: the share of its requests that each revision gets, by its weights and its canary."""

from collections.abc import Collection, Mapping

from trimaran.control.revision import Revision
from trimaran.control.state import State
from trimaran.control.storage.wanted import WantedCanary, WantedState
from trimaran.model.settings import Traffic
from trimaran.model.signature import Signature
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.control_pb2 import Split


def leading_version(versions: Collection[int], traffic: Traffic) -> int:
    """The one that takes all the traffic if there are no weights: the latest that is no shadow."""
    return max(versions, key=lambda version: (not traffic.shadow or version != traffic.shadow.version, version))


def choose_split(state: State, wanted: WantedState, model: str) -> Split | None:
    """None if the latest version simply takes every request."""
    if not (serving := state.serving(model)):
        return None
    latest, record = serving[max(serving)], wanted.canary(model)
    canary = canary_of(state, record, model)
    split = _split(serving, wanted.of(model).weights, canary, _canary_share(canary, record) if canary and record else 0)
    is_plain = [each.revision for each in split.shares] == [latest.id] and not split.HasField("shadow")
    # A sequence that began under an earlier split must be found for as long as its revision exists.
    has_old_sequences = model in state.splits and latest.config.HasField("sequence_batching") and state.of(model)[1:]
    return split if has_old_sequences or state.candidates(model) or not is_plain else None


def canary_of(state: State, record: WantedCanary | None, model: str) -> Revision | None:
    """The candidate that `record` is about. Other candidates of the same load wait for its verdict."""
    return next((each for each in state.candidates(model) if record and each.digest == record.digest), None)


def _canary_share(canary: Revision, record: WantedCanary) -> float:
    if record.state == "running" and (rules := canary.settings.canary):
        return rules.steps[min(record.step, len(rules.steps) - 1)] / 100
    return float(record.state != "rolled back")


def _split(
    serving: Mapping[int, Revision], weights: Mapping[int, float] | None, canary: Revision | None, canary_share: float
) -> Split:
    """`weights` override the settings'. Those of versions that are not served are ignored."""
    latest = serving[max(serving)]
    traffic = latest.settings.traffic
    usable = _usable(weights or {}, serving) or _usable(traffic.weights, serving)
    usable = usable or {leading_version(serving, traffic): 1}
    split = Split(model=latest.model, sticky_header=(canary or latest).settings.traffic.sticky_header)
    for version, weight in usable.items():
        split.shares.add(revision=serving[version].id, share=(1 - canary_share) * weight / sum(usable.values()))
    if canary:
        split.shares.add(revision=canary.id, share=canary_share)
    if (shadow := traffic.shadow) and shadow.version in serving and shadow.version not in usable:
        split.shadow.revision, split.shadow.share = serving[shadow.version].id, shadow.share
    return split


def mismatch(stable: Revision, canary: Revision) -> str:
    """Why the canary would refuse requests that the stable one takes. The gateway would fail those unseen."""
    old, new = (Signature(config_to_dict(each.config)) for each in (stable, canary))
    if new.decoupled != old.decoupled:
        return "only one of them is decoupled"
    if not new.runs_whole_requests and (old.runs_whole_requests or new.max_batch_size < old.max_batch_size):
        return "its max_batch_size is smaller"
    for name, spec in old.inputs.items():
        other = new.inputs.get(name)
        if not other or other.datatype != spec.datatype or not _covers(other.shape, spec.shape):
            return f"its input '{name}' is missing, or of another type or shape"
    for name, spec in new.inputs.items():
        if not spec.optional and (name not in old.inputs or old.inputs[name].optional):
            return f"it requires the input '{name}'"
    return next((f"it lacks the output '{name}'" for name in old.outputs if name not in new.outputs), "")


def _covers(wide: tuple[int, ...], narrow: tuple[int, ...]) -> bool:
    return len(wide) == len(narrow) and all(size in (other, -1) for size, other in zip(wide, narrow, strict=True))


def _usable(weights: Mapping[int, float], serving: Collection[int]) -> dict[int, float]:
    return {version: weight for version, weight in sorted(weights.items()) if weight and version in serving}
