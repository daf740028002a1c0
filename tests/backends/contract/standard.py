"""The model that each tensor framework builds for the contract, and what is sent to it.

A, B    FP32 [batch, length]  ->  MIX    FP32 [batch, length]  tanh(A * WEIGHT + B); unequal lengths are an error
                                  ROWS   INT32 [batch, 1]      the size of the batch that the model saw
IN_<T>  T [batch, 2]          ->  OUT_<T>                      the two columns swapped, for each of the form's types
"""

import numpy as np

from trimaran.model.datatypes import numpy_dtype

WEIGHT = 0.75
ROWS = 4  # in every sample, and the most in a batch


def samples(form):
    """Batches of different lengths."""
    return [_batch(form, length, length) for length in (3, 1, 5000)]


def refused(form):
    """A batch that the config allows and the model does not."""
    return _batch(form, 2, 3)


def _batch(form, a_length, b_length):
    random = np.random.default_rng(a_length)
    return {
        "A": random.standard_normal((ROWS, a_length), np.float32),
        "B": random.standard_normal((ROWS, b_length), np.float32),
        **{f"IN_{datatype}": random.permuted(_values(datatype)).reshape(ROWS, 2) for datatype in form.datatypes},
    }


def _values(datatype):
    """Eight values, which do not survive a detour through a narrower type."""
    dtype = numpy_dtype(datatype)
    if datatype == "BYTES":
        return np.array([text.encode() for text in ("", "a", "héllo", "世界", " ", "a\nb", "x" * 300, "z")], dtype)
    if datatype == "BOOL":
        return np.arange(8) % 3 == 0
    if "INT" in datatype:
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, *range(1, 7)], dtype)
    return (np.arange(-4, 4) / 3).astype(dtype)
