"""A model's own Python environment: finding it, preparing it on the worker's node, and running the worker in it."""

from pathlib import Path

from trimaran.model.options import WorkerSpec


def find_requirements(folder: Path, version: int) -> Path | None:
    files = (folder / str(version) / "requirements.txt", folder / "requirements.txt")
    return next((file for file in files if file.is_file()), None)


def move_to_own_environment(spec: WorkerSpec) -> None:
    """Returns if the model runs in the server's environment. Otherwise the worker runs in a child of this process,
    under the model's interpreter, and this process ends as that one does.

    Raises ServingError if the environment cannot be had.
    """
    if spec.environment and (spec.environment.path or find_requirements(Path(spec.folder), spec.version)):
        from trimaran.cluster.environments.child import run_in  # noqa: PLC0415 (most workers need neither)
        from trimaran.cluster.environments.prepare import prepared_environment  # noqa: PLC0415

        with prepared_environment(Path(spec.folder), spec.version, spec.environment) as prefix:
            if prefix:
                run_in(prefix, spec)
