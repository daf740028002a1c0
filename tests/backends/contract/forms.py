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
THRESHOLD = 0.9


def _features(columns, seed=0):
    features = np.random.default_rng(seed + 1).standard_normal((standard.ROWS, columns), np.float32)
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
        samples=lambda form: [_features(FEATURES, seed) for seed in range(20)],
        refused=lambda form: _features(FEATURES - 1),
    )


# It refuses the samples of the 64-bit types, which need all their bits; test_openvino.py has those.
_OPENVINO_TYPES = types_except("BF16", "BYTES", "INT64", "UINT64", "FP64")

FORMS = [
    Form("savedmodel", "tensorflow", "model.savedmodel/saved_model.pb", "Incompatible shapes"),
    Form(
        "graphdef",
        "tensorflow",
        "model.graphdef",
        "Incompatible shapes",
        completes=False,
        config='platform: "tensorflow_graphdef"',
    ),
    Form("openvino_ir", "openvino", "model.xml", "index: 1 mismatch", datatypes=_OPENVINO_TYPES),
    Form("openvino_onnx", "openvino", "model.onnx", "index: 1 mismatch", datatypes=_OPENVINO_TYPES),
    Form("jax_export", "jax", "model.jax", "dimension size", datatypes=types_except("BYTES")),
    _forest("xgboost_probabilities", "xgboost.json", model_type="xgboost_json", output_class=True, predict_proba=True),
    _forest("xgboost_regression", "xgboost.ubj", model_type="xgboost_ubj", is_classifier=False),
    _forest("lightgbm_threshold", "model.txt", model_type="lightgbm", is_classifier=True, threshold=THRESHOLD),
    _forest("sklearn_labels", "checkpoint.tl"),
    Form(
        "torchscript",
        "pytorch",
        "model.pt",
        "must match the size",
        disagreement=None,  # it shows at the first run
        datatypes=types_except("BYTES"),
        completes=False,
    ),
    Form("torch_export", "pytorch", "model.pt2", "Guard failed|Expected input", datatypes=types_except("BYTES")),
    Form("native_library", "native", "model.so", "same length", disagreement=None, completes=False),
    Form("onnx", "onnxruntime", "model.onnx", "broadcast", datatypes=types_except("BF16")),
    Form("python", "python", "model.py", "broadcast", unreadable="model.py", disagreement=None, completes=False),
]
