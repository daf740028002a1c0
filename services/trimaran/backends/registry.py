"""The installed backends, by name. A runtime is imported only by the worker that runs it."""

import logging
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name

from trimaran.backends.interface import Backend, Host, Model
from trimaran.backends.spec import BackendSpec
from trimaran.model.errors import invalid, unavailable

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "trimaran.backends"


@cache
def installed_backends() -> dict[str, BackendSpec]:
    """In order of precedence. One whose entry point is broken is left out, with a warning."""
    specs = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            spec = entry.load()
            if not isinstance(spec, BackendSpec):
                raise TypeError(f"'{entry.value}' is not a BackendSpec")
        except Exception as error:
            logger.warning("backend '%s' cannot be used, as its entry point fails: %r", entry.name, error)
        else:
            specs[entry.name] = spec
    return dict(sorted(specs.items(), key=lambda item: (item[1].precedence, item[0])))


def create_backend(backend_name: str, model: Model, host: Host) -> Backend:
    spec = installed_backends().get(backend_name)
    if spec is None:
        raise invalid(
            f"unable to find backend library for backend '{backend_name}' of model '{model.name}': "
            f"the backends are {', '.join(sorted(installed_backends()))}"
        )
    try:
        backend_class = resolve_name(spec.implementation)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in spec.install_commands:
            raise
        raise unavailable(
            f"model '{model.name}' needs the package {package}, which is not installed: "
            f"run {spec.install_commands[package]}"
        ) from None
    backend: Backend = backend_class(model, host)
    return backend
