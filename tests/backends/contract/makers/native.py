from pathlib import Path

from tests.backends.contract.makers.python import standard
from tests.backends.contract.standard import WEIGHT
from tests.backends.native.compiler import compile_model


def native_library(form, folder):
    """C has no framework to ask, so numpy gives the answers."""
    compile_model(Path(__file__).with_name("standard.c"), folder, f"-DWEIGHT={WEIGHT}f")
    return lambda inputs: standard(inputs, len(inputs["A"]))
