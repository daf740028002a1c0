"""Chooses each model's scheduler. It does no I/O: it is given events and the time."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from math import inf

from trimaran.wire.proto.control_pb2 import WorkerReport

# How long a scheduler that has stopped following keeps its models, in case it is only restarting.
GRACE_S = 2.0
# After control's own start, schedulers first have to find it again.
STARTING_GRACE_S = 15.0
# How long a worker that no scheduler reports is taken to be on its way from one to another.
MOVING_GRACE_S = 15.0


class Membership:
    """The schedulers, by address."""

    def __init__(self, expected: Iterable[str], now_s: float) -> None:
        self._present: dict[str, bool] = {}  # whether each is leaving
        self._expiry_s = dict.fromkeys(expected, now_s + STARTING_GRACE_S)  # when each absent one loses its models

    def update(self, present: Mapping[str, bool], now_s: float) -> None:
        """`present` has every scheduler that follows control now, and whether it is leaving."""
        for address, was_leaving in self._present.items():
            self._expiry_s[address] = now_s if was_leaving else now_s + GRACE_S
        self._present = dict(present)
        self._expiry_s = {
            address: until_s
            for address, until_s in self._expiry_s.items()
            if until_s > now_s and address not in present
        }

    @property
    def available(self) -> list[str]:
        """Those that can be given a model."""
        return sorted(address for address, is_leaving in self._present.items() if not is_leaving)

    @property
    def absent(self) -> list[str]:
        """Those that are not connected, but keep their models for now."""
        return sorted(self._expiry_s)

    def wake_s(self) -> float:
        return min(self._expiry_s.values(), default=inf)


class WorkerReports:
    """Merges the schedulers' reports, so that a worker keeps its state while it moves from one to another."""

    def __init__(self, known: Iterable[WorkerReport], now_s: float) -> None:
        self._last = {report.worker_id: report for report in known if report.worker_id}
        self._missing = dict.fromkeys(self._last, now_s + MOVING_GRACE_S)  # until when each is remembered

    def merge(self, reports: Iterable[WorkerReport], now_s: float) -> list[WorkerReport]:
        """`reports` are all that the schedulers say now."""
        current: dict[str, WorkerReport] = {}
        for report in reports:
            # A scheduler that has lost a worker calls it stopping, though it may have found another.
            if report.worker_id not in current or report.state != WorkerReport.STATE_STOPPING:
                current[report.worker_id] = report
        self._missing = {
            worker_id: self._missing.get(worker_id, now_s + MOVING_GRACE_S) for worker_id in self._last.keys() - current
        }
        # A scheduler reports any worker that has just connected as starting.
        self._last.update((key, each) for key, each in current.items() if each.state != WorkerReport.STATE_STARTING)
        for worker_id in [worker_id for worker_id, until_s in self._missing.items() if until_s <= now_s]:
            del self._last[worker_id], self._missing[worker_id]
        return list(self._last.values())

    def wake_s(self) -> float:
        return min(self._missing.values(), default=inf)


def group(ties: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """The models that must stay together. A model is tied to other models by name, or to anything else in common."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(member: Hashable) -> Hashable:
        while (above := leaders.setdefault(member, member)) != member:
            leaders[member] = member = leaders[above]
        return member

    for model, others in ties.items():
        for other in others:
            leaders[leader(other)] = leader(model)
    groups: dict[Hashable, list[str]] = {}
    for model in sorted(ties):
        groups.setdefault(leader(model), []).append(model)
    return list(groups.values())


def assign(
    groups: list[list[str]], before: Mapping[str, str], available: list[str], absent: list[str]
) -> dict[str, str]:
    """The owner of each model: as even as the groups allow, with as few moves as that takes.

    With nobody to take it, a model stays where it is, even with a scheduler that is leaving or gone.
    """
    held: dict[str, list[list[str]]] = {address: [] for address in (*available, *absent)}
    unassigned = []
    for models in groups:
        votes = Counter(before[model] for model in models if model in before)
        home = next((address for address, _ in votes.most_common() if address in held or not available), None)
        if home is None:
            unassigned.append(models)
        else:
            held.setdefault(home, []).append(models)

    counts = Counter({address: sum(map(len, own)) for address, own in held.items()})

    def give(models: list[str], address: str) -> None:
        held[address].append(models)
        counts[address] += len(models)

    if candidates := available or absent:
        for models in sorted(unassigned, key=len, reverse=True):
            give(models, min(candidates, key=counts.__getitem__))
    while available:
        emptiest = min(available, key=counts.__getitem__)
        moves = (
            (address, models)
            for address in sorted(available, key=counts.__getitem__, reverse=True)
            for models in reversed(held[address])
            if counts[emptiest] + len(models) < counts[address]
        )
        if (move := next(moves, None)) is None:
            break
        address, models = move
        held[address].remove(models)
        counts[address] -= len(models)
        give(models, emptiest)
    return {model: address for address, own in held.items() for models in own for model in models}
