"""Whether a revision's requests may run a second time."""

from trimaran.backends.registry import installed_backends
from trimaran.control.state import Revision


def may_replay(revision: Revision) -> bool:
    """For an ensemble this is only its own consent: each of its steps must allow it too."""
    config = revision.config
    if config.HasField("sequence_batching"):
        return False
    if revision.settings.replay is not None:
        return revision.settings.replay
    spec = installed_backends().get(config.backend)
    return config.HasField("ensemble_scheduling") or (spec is not None and not spec.runs_user_code)
