"""Every form of model that the contract covers. To add one, add a line here and a function to its maker."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.backends.contract import standard
from trimaran.model.datatypes import ELEMENT_BYTES

EVERY_TYPE = tuple(ELEMENT_BYTES)


def types_except(*datatypes):
    return tuple(datatype for datatype in EVERY_TYPE if datatype not in datatypes)


@dataclass(frozen=True)
class Form:
    name: str  # of the model, and of the function that makes it
    backend: str  # and the maker is makers/BACKEND.py
    file: str  # under the version folder: the one that the bad-input cases damage
    failure: str  # a pattern in the error for the refused batch
    unreadable: str = "unable to load model"  # a pattern in the error for a damaged file
    disagreement: str | None = "TYPE_INT8"  # in the error for a config with a wrong type; None if it cannot be seen
    datatypes: tuple[str, ...] = EVERY_TYPE
    completes: bool = True  # if not, the suite writes the tensors into the config
    config: str = ""  # anything else that config.pbtxt must say
    samples: Callable = standard.samples
    refused: Callable = standard.refused


FEATURES = 5


def _features(columns):
    features = np.random.default_rng(columns).standard_normal((standard.ROWS, columns), np.float32)
    features[1, 0] = np.nan  # a missing value
    return {"input__0": features}


def _forest(name, file, **parameters):
    """Its config leaves the number of features open, so that the wrong number gets as far as the model."""
    config = 'input { name: "input__0" dims: -1 } ' + " ".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in parameters.items()
    )
    return Form(
        name,
        "fil",
        file,
        failure=f"takes {FEATURES} features",
        config=config,
        samples=lambda form: [_features(FEATURES)],
        refused=lambda form: _features(FEATURES - 1),
    )


FORMS = [
    Form("onnx", "onnxruntime", "model.onnx", "broadcast", datatypes=types_except("BF16")),
    Form("python", "python", "model.py", "broadcast", unreadable="model.py", disagreement=None, completes=False),
]
