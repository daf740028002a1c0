"""Which models a model's answers depend on: an ensemble's steps, and those that a Python model calls."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from trimaran.wire.proto.control_pb2 import Revision, Split

_NOT_SERVED = ""
# A model may take the names that it calls from its requests, so their number needs a bound.
_MAX_UNSERVED_CALLEES = 64


class Callees:
    def __init__(self) -> None:
        self.generation = 0  # rises whenever any model's answers may have changed
        self._digests: dict[str, str] = {}  # by model, of all its served versions
        self._direct: defaultdict[str, set[str]] = defaultdict(set)

    def follow(self, revisions: Iterable[Revision], splits: Iterable[Split] = ()) -> None:
        """Canaries and shares count too, so that no answer of a version outlives its traffic."""
        digests = {split.model: str([(each.revision, each.share) for each in split.shares]) for split in splits}
        for revision in sorted(revisions, key=lambda each: each.version):
            if revision.phase in (Revision.PHASE_SERVING, Revision.PHASE_CANDIDATE):
                digests[revision.model] = digests.get(revision.model, "") + revision.digest
                self._direct[revision.model].update(s.model_name for s in revision.config.ensemble_scheduling.step)
        if digests != self._digests:
            self._digests = digests
            self.generation += 1

    def add(self, model: str, callee: str) -> None:
        direct = self._direct[model]
        if callee in self._digests or len(direct) < _MAX_UNSERVED_CALLEES:
            direct.add(callee)

    def of(self, model: str) -> dict[str, str]:
        """Every model that it is known to reach, each with its digest."""
        found: dict[str, str] = {}
        unvisited = list(self._direct.get(model, ()))
        while unvisited:
            if (callee := unvisited.pop()) not in found:
                found[callee] = self._digests.get(callee, _NOT_SERVED)
                unvisited += self._direct.get(callee, ())
        return found

    def are_current(self, callees: Mapping[str, str]) -> bool:
        return all(self._digests.get(callee, _NOT_SERVED) == digest for callee, digest in callees.items())
