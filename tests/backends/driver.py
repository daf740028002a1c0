"""Drives a backend inside the test process, as a worker does."""

from google.protobuf import text_format

from tests.backends.onnx_models import execute
from trimaran.backends.interface import Instance, Model
from trimaran.backends.registry import create_backend
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig


class Driver:
    def __init__(self, backend_name, folder):
        self._backend_name, self._folder = backend_name, folder
        self.version = folder / "1"
        self.version.mkdir()

    def complete(self, text="", **parameters):
        config = text_format.Parse(text, ModelConfig())
        for key, value in parameters.items():
            config.parameters[key].string_value = str(value)
        return self._create().complete_config(config_to_dict(config))

    def load(self, text="", kind="CPU", threads=1, precision=None, **parameters):
        self.backend = self._create()
        self.backend.load(self.complete(text, **parameters), Instance("m_0_0", kind, 0, threads, precision))
        return self

    def run(self, **inputs):
        return execute(self.backend, inputs)[0]

    def _create(self):
        return create_backend(self._backend_name, Model("m", 1, self._folder), host=None)
