"""What an ensemble inherits from its steps."""

from collections.abc import Callable, Collection

from trimaran.wire.proto.control_pb2 import Revision


def models_with(revisions: Collection[Revision], has_trait: Callable[[Revision], bool]) -> set[str]:
    """Those with such a revision, and the ensembles that call one of them at any depth."""
    found = {revision.model for revision in revisions if has_trait(revision)}
    calls = [(each.model, step.model_name) for each in revisions for step in each.config.ensemble_scheduling.step]
    while callers := {ensemble for ensemble, step in calls if step in found} - found:
        found |= callers
    return found
