from pathlib import Path

import pytest

from trimaran.backends.interface import Model
from trimaran.backends.parameters import Parameters
from trimaran.model.errors import ServingError
from trimaran.repository.config.backends import backends_by_filename


def parameters(value, **backend_options):
    return Parameters(Model("m", 1, Path(), backend_options), {"parameters": {"key": {"string_value": value}}})


def test_a_model_overrides_the_backends_options():
    found = parameters(" 2 ", key="1", other="3")
    assert (found.count("key", 0), found.count("other", 0), found.count("absent", 4)) == (2, 3, 4)


def test_case_does_not_matter():
    assert [parameters(text).switch("key", False) for text in ("YES", "On", "1", "no")] == [True, True, True, False]
    assert parameters("cpu").choice("key", ["CPU"]) == "CPU"


@pytest.mark.parametrize(
    ("value", "read", "expected"),
    [
        ("-1", lambda found: found.count("key", 0), "a whole number, 0 or more"),
        ("1.5", lambda found: found.number("key", 0, lowest=0, highest=1), "a number from 0 to 1"),
        ("", lambda found: found.switch("key", True), "true or false"),
        ("c", lambda found: found.choice("key", "ab"), "one of a, b"),
    ],
)
def test_a_bad_value_is_named(value, read, expected):
    with pytest.raises(ServingError, match=f"key of model 'm' must be {expected}.*, not '{value}'"):
        read(parameters(value))


@pytest.mark.parametrize("data", ["xgboost.json", "model.txt", "model.jax"])
def test_a_python_model_may_keep_a_file_that_another_backend_reads(data):
    order = list(backends_by_filename())
    assert order.index("model.py") < order.index(data)
