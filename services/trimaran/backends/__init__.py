"""One module per runtime, imported only by the worker that needs it.

The names here are public, for backends in other packages, and the modules below are not.
See docs/guides/custom-backends.md.
"""

from trimaran.backends.batched import BatchedBackend
from trimaran.backends.interface import Config, Instance, Model
from trimaran.backends.native import native_include_dir
from trimaran.backends.spec import BackendSpec, ModelFile
from trimaran.model.errors import Code, ServingError

__all__ = [
    "BackendSpec",
    "BatchedBackend",
    "Code",
    "Config",
    "Instance",
    "Model",
    "ModelFile",
    "ServingError",
    "native_include_dir",
]
