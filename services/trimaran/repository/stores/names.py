"""Which entries of a repository can be models."""

from pathlib import Path

# What Python, file systems, archivers and network drives leave behind.
_IGNORED = {"__pycache__", "lost+found", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle"}


def is_ignored(name: str) -> bool:
    """Whether an entry of a repository is never a model. A ConfigMap's `..data` is among the dot-folders."""
    return name.startswith(".") or name in _IGNORED


def is_model_name(name: str) -> bool:
    return bool(name) and "/" not in name and "\0" not in name and not is_ignored(name)


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_ignored(entry.name) and entry.is_dir())
