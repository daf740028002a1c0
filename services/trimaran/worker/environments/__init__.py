"""A model's own Python environment: finding it, preparing it on the worker's node, and running the worker in it."""

from pathlib import Path


def find_requirements(folder: Path, version: int) -> Path | None:
    files = (folder / str(version) / "requirements.txt", folder / "requirements.txt")
    return next((file for file in files if file.is_file()), None)
