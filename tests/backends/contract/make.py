"""Makes one backend's models and records the framework's own answers: python -m ...make BACKEND FOLDER.

It runs in a process of its own, so that the tests import no framework. A maker has one function for each form, which
takes the form and an empty version folder, saves the model there, and returns a function that runs the model in the
framework, from a dict of arrays to a dict of arrays.
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from tests.backends.contract.forms import FORMS


def make(backend, folder):
    maker = import_module(f"tests.backends.contract.makers.{backend}")
    for form in FORMS:
        if form.backend == backend:
            version = folder / form.name / "1"
            version.mkdir(parents=True)
            run = getattr(maker, form.name)(form, version)
            answers = [{name: np.array(array) for name, array in run(inputs).items()} for inputs in form.samples(form)]
            (folder / f"{form.name}.answers").write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]))
