"""The backends by name. A runtime is imported only by the worker that runs it."""

import importlib
from typing import NamedTuple

from trimaran.backends.interface import Backend, Host, Model
from trimaran.model.errors import invalid, unavailable


class _Entry(NamedTuple):
    module: str
    class_name: str
    package: str = ""  # what the module imports beyond Trimaran's own dependencies
    extra: str = ""  # the extra that installs that package


_BACKENDS = {
    "onnxruntime": _Entry("trimaran.backends.onnx", "OnnxBackend", package="onnxruntime", extra="onnx"),
    "python": _Entry("trimaran.backends.python.backend", "PythonBackend"),
}


def create_backend(backend_name: str, model: Model, host: Host) -> Backend:
    entry = _BACKENDS.get(backend_name)
    if entry is None:
        raise invalid(
            f"unable to find backend library for backend '{backend_name}' of model '{model.name}': "
            f"the backends are {', '.join(_BACKENDS)}"
        )
    try:
        module = importlib.import_module(entry.module)
    except ModuleNotFoundError as error:
        if error.name != entry.package:
            raise
        raise unavailable(
            f"model '{model.name}' needs the package {entry.package}, which is not installed: "
            f'run `pip install ".[{entry.extra}]"` in a checkout of Trimaran'
        ) from None
    backend: Backend = getattr(module, entry.class_name)(model, host)
    return backend
