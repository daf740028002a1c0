"""Calls Trimaran's models from a Ray Serve application. Only the names in `__all__` are public."""

from importlib.util import find_spec

if not find_spec("starlette"):
    raise ImportError("trimaran.serve needs Ray Serve; in a checkout of Trimaran, run: pip install '.[serve]'")

from trimaran.model.errors import Code, ServingError
from trimaran.serve.deployment import ModelHandle, Trimaran

__all__ = ["Code", "ModelHandle", "ServingError", "Trimaran"]
