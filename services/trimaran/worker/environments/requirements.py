"""Builds a venv from a requirements.txt."""

import hashlib
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from trimaran.model.errors import ServingError, invalid
from trimaran.model.text_files import decode
from trimaran.worker.environments.tools import run_tool

logger = logging.getLogger(__name__)

_PIP_INSTALL = ("install", "--quiet", "--no-input", "--disable-pip-version-check", "--no-warn-script-location")
_WAYS_OUT = (
    "To use the server's own packages, remove install_requirements from trimaran.yaml. "
    "To install without a network, put the wheels beside it, and begin it with `--no-index` and `--find-links .`"
)


def are_met(file: Path) -> bool:
    """Whether the server has every package, as when the file only records what its image was built with."""
    try:
        return all(_is_installed(Requirement(line)) for line in _lines(file))
    except InvalidRequirement:  # an option or a path, which only pip understands
        return False


def key(file: Path) -> str:
    """Changes with the interpreter, the requirements, and the files beside them that they name."""
    digest = hashlib.sha256(f"{sys.version} {sys.base_prefix} {sysconfig.get_platform()} {_lines(file)!a}".encode())
    for named in _named_files(file, {file.resolve()}):
        with named.open("rb") as content:
            digest.update(os.fsencode(named.name) + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def build(file: Path, prefix: Path) -> None:
    if any(line.startswith(("-e", "--editable")) for line in _lines(file)):
        raise invalid(f"{file.name} has an editable install, whose folder would not last; remove the -e")
    logger.info("building an environment from %s", file.name)
    python = prefix / "bin/python"
    lends_pip = find_spec("pip") is not None  # which saves seconds, and works where ensurepip is missing
    venv_options = ["--without-pip"] if lends_pip else []
    run_tool([sys.executable, "-m", "venv", *venv_options, prefix], prefix, "cannot create a venv")
    pip: list[str | Path] = [sys.executable, "-Pm", "pip", "--python", python] if lends_pip else [python, "-Pm", "pip"]
    try:
        run_tool([*pip, *_PIP_INSTALL, "--requirement", file.name], file.parent, f"pip cannot install {file.name}")
    except ServingError as error:
        raise invalid(f"{error.message}\n{_WAYS_OUT}") from None


def _lines(file: Path) -> list[str]:
    text = decode(file.read_bytes(), file.name)
    return [line for each in text.splitlines() if (line := re.sub(r"(^|\s)#.*", "", each).strip())]


def _is_installed(requirement: Requirement, extra: str = "") -> bool:
    if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
        return True
    try:
        installed = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    if requirement.url or not requirement.specifier.contains(installed.version, prereleases=True):
        return False
    needs = (Requirement(each) for each in installed.requires or () if requirement.extras)
    return all(
        _is_installed(need, wanted)
        for need in needs
        for wanted in requirement.extras
        if need.marker and need.name != requirement.name
    )


def _named_files(file: Path, seen: set[Path]) -> Iterator[Path]:
    for word in re.split(r"[\s=\[;]+", " ".join(_lines(file))):
        path = file.parent / word.removeprefix("file:")
        if not word or os.path.isabs(word) or not os.path.exists(path) or path.resolve() in seen:  # noqa: PTH110, PTH117
            continue
        seen.add(path.resolve())
        if path.is_dir():
            yield from sorted(each for each in path.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
        elif path.is_file():
            yield path
            if path.suffix in (".txt", ".in"):
                yield from _named_files(path, seen)
