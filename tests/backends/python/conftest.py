import textwrap
from contextlib import ExitStack

import pytest

from tests.backends.python.models import HEADER, X_TO_Y
from trimaran.testing import ModelHarness


@pytest.fixture
def write_model(tmp_path):
    """Writes a model whose class has the given body, and returns its folder."""

    def write_model(body, config="", *, name="m", tensors=X_TO_Y, files=None):
        source = HEADER + textwrap.indent(textwrap.dedent(body), "    ")
        contents = {"config.pbtxt": f'backend: "python" {tensors} {config}', "1/model.py": source, **(files or {})}
        for path, text in contents.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_model


@pytest.fixture
def load(write_model):
    """Like `write_model`, but returns the model in a harness. These probe the API, whatever their configs say."""
    with ExitStack() as harnesses:

        def load(*arguments, check_outputs=False, **options):
            layout = {key: options.pop(key) for key in ("name", "tensors", "files") if key in options}
            folder = write_model(*arguments, **layout)
            return harnesses.enter_context(ModelHarness(folder, check_outputs=check_outputs, **options))

        yield load
