"""A worker's entry point, under every launcher."""

import logging
from pathlib import Path
from typing import NoReturn

from trimaran.model.options import WorkerSpec
from trimaran.worker.environments import find_requirements
from trimaran.worker.process import run_process

logger = logging.getLogger(__name__)


def run(spec_json: str) -> NoReturn:
    run_process(spec_json, _move_to_own_environment)


def _move_to_own_environment(spec: WorkerSpec) -> None:
    """Returns if the model runs in the server's environment. Otherwise the worker runs in a child of this process,
    under the model's interpreter, and this process ends as that one does.

    Raises ServingError if the environment cannot be had.
    """
    if spec.environment:
        from trimaran.worker.environments.child import run_in  # noqa: PLC0415 (most workers need neither)
        from trimaran.worker.environments.prepare import prepared_environment  # noqa: PLC0415

        with prepared_environment(Path(spec.folder), spec.version, spec.environment) as prefix:
            if prefix:
                run_in(prefix, spec)
    elif spec.backend == "python" and find_requirements(Path(spec.folder), spec.version):
        fix = "`install_requirements: true` in its trimaran.yaml"
        logger.info("'%s' uses the server's packages; its requirements.txt is installed only with %s", spec.model, fix)
