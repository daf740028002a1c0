"""Whether a revision's requests may run a second time."""

from pathlib import Path

from trimaran.backends.registry import installed_backends
from trimaran.control.state import Revision


def may_replay(revision: Revision) -> bool:
    """For an ensemble this is only its own consent: each of its steps must allow it too."""
    config = revision.config
    if config.HasField("sequence_batching"):
        return False
    if revision.settings.replay is not None:
        return revision.settings.replay
    return config.HasField("ensemble_scheduling") or not _runs_user_code(revision)


def _runs_user_code(revision: Revision) -> bool:
    spec = installed_backends().get(revision.config.backend)
    if spec is None or spec.runs_user_code or revision.config.default_model_filename.endswith(".py"):
        return True
    version = Path(revision.folder, str(revision.version))
    return any((version / file.name).exists() for file in spec.files if file.name.endswith(".py"))
