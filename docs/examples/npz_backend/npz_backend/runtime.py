"""Y = X @ weight + bias. Only the workers of this backend's models import this file."""

import numpy as np

from trimaran.backends import BatchedBackend, Code, ServingError


class NpzBackend(BatchedBackend):
    def complete_config(self, config):
        features, targets = self._read(config)["weight"].shape
        config["max_batch_size"] = config["max_batch_size"] or 32
        config["input"] = config["input"] or [{"name": "X", "data_type": "TYPE_FP32", "dims": [features]}]
        config["output"] = config["output"] or [{"name": "Y", "data_type": "TYPE_FP32", "dims": [targets]}]
        return config

    def load_runtime(self, config, instance):
        self._arrays = self._read(config)

    def run(self, inputs, output_names):
        if not np.isfinite(inputs["X"]).all():
            raise ServingError(Code.INVALID_ARGUMENT, "X must hold finite numbers")
        return [inputs["X"] @ self._arrays["weight"] + self._arrays["bias"]]

    def _read(self, config):
        with np.load(self.model.folder / str(self.model.version) / config["default_model_filename"]) as file:
            return {name: file[name].astype(np.float32) for name in ("weight", "bias")}
