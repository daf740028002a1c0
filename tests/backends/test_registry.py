import subprocess
import sys

import pytest

from trimaran.backends.interface import Model
from trimaran.backends.registry import create_backend
from trimaran.model.errors import ServingError


def test_an_unknown_backend_lists_the_known_ones(tmp_path):
    with pytest.raises(ServingError, match=r"backend 'caffe' of model 'm'.*onnxruntime, .*python"):
        create_backend("caffe", Model("m", 1, tmp_path), host=None)


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "trimaran.backends.onnx", raising=False)
    with pytest.raises(ServingError, match=r'pip install "\.\[onnx\]"'):
        create_backend("onnxruntime", Model("m", 1, tmp_path), host=None)


@pytest.mark.slow
def test_the_python_backend_imports_nothing_heavy():
    code = "import sys, c_python_backend_utils, trimaran.backends.python.backend; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"asyncio", "ml_dtypes", "onnxruntime", "google.protobuf"}.intersection(modules)
