"""From a model's setting to an environment that is ready to run."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from trimaran.model.errors import internal, invalid
from trimaran.model.options import EnvironmentSpec
from trimaran.worker.environments import archive, find_requirements, requirements
from trimaran.worker.environments.cache import EnvironmentCache

MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"


@contextmanager
def prepared_environment(folder: Path, version: int, spec: EnvironmentSpec) -> Iterator[Path | None]:
    """The environment's top folder, which is kept while the block lasts; None if the server's own will do.

    It blocks while the environment is built, here or by another worker. Raises ServingError.
    """
    with ExitStack() as held:
        try:
            prefix = _prepare(folder, version, spec, held)
        except OSError as error:
            raise internal(
                f"cannot prepare the model's environment in {spec.cache_dir} (--model-cache-dir moves it): {error}"
            ) from None
        yield prefix


def _prepare(folder: Path, version: int, spec: EnvironmentSpec, held: ExitStack) -> Path | None:
    cache = EnvironmentCache(Path(spec.cache_dir, "environments"), spec.cache_bytes)
    if not spec.path:
        file = find_requirements(folder, version)
        if file is None:
            fix = f"put one in the model's folder or in {version}/, or remove the key"
            raise invalid(f"trimaran.yaml has install_requirements, but there is no requirements.txt; {fix}")
        if requirements.are_met(file):
            return None
        return held.enter_context(cache.use(requirements.key(file), partial(requirements.build, file)))

    path = Path(spec.path.replace(MODEL_DIRECTORY, str(folder)))
    if path.is_file():
        with path.open("rb") as packed:
            key = hashlib.file_digest(packed, "sha256").hexdigest()
        prefix = archive.find_prefix(held.enter_context(cache.use(key, partial(archive.unpack, path))))
    elif path.is_dir():
        prefix = path.absolute()
    else:
        raise invalid(
            f"Failed to get the canonical path for {spec.path}: EXECUTION_ENV_PATH names nothing on this node; "
            f"put the environment in the model's folder, and name it as {MODEL_DIRECTORY}/NAME"
        )
    python = prefix / "bin/python"
    if not os.access(python, os.X_OK):
        raise invalid(f"EXECUTION_ENV_PATH '{spec.path}' is no usable Python environment: {_why_unusable(python)}")
    return prefix


def _why_unusable(python: Path) -> str:
    if python.is_symlink() and not python.exists():
        return f"its bin/python leads to {python.resolve()}, which this node lacks; pack it with conda-pack instead"
    if python.exists():
        return "its bin/python is not executable; an object store keeps no permissions, so upload an archive"
    return "it has no bin/python; name a venv, or an archive that conda-pack made"
