"""A bytecode cache for the large frameworks.

`make` installs them uncompiled, so under PYTHONDONTWRITEBYTECODE each import of TensorFlow would compile it anew.
"""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

_FOLDER = str(Path(__file__).parents[2] / "build/bytecode")

ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": _FOLDER}


def caching():
    return patch.multiple(sys, dont_write_bytecode=False, pycache_prefix=_FOLDER)


def import_framework(name):
    with caching():
        return import_module(name)
