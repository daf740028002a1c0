"""A simulated device that sleeps for each batch and times itself, and a whole-array backend that runs on it.

The server's workers import this. model_files/device/1/model.py is the same as a Python model.
"""

import time

import numpy as np

from trimaran.backends import BackendSpec, BatchedBackend, Config, Instance
from trimaran.model.tensor import Array

# Its requests are replayed, as those of the built-in runtimes are.
SPEC = BackendSpec(implementation=f"{__name__}:DeviceBackend", runs_user_code=False)
ANSWER_VALUES = 4


def answer(x: Array) -> Array:
    """Each row's last values. It costs almost nothing, as it counts as time that the device is idle."""
    return x.reshape(len(x), -1)[:, -ANSWER_VALUES:].copy()


class Device:
    def __init__(self, config: Config) -> None:
        settings = {key: each["string_value"] for key, each in config["parameters"].items()}
        self._sleep_s, self._journal = float(settings["sleep_s"]), settings["journal"]
        self._batches: list[float] = []

    def run(self, rows: int) -> None:
        start_s = time.monotonic()
        time.sleep(self._sleep_s)
        self._batches += (start_s, time.monotonic(), rows)

    def close(self) -> None:
        """Writes the journal: each batch's start, end and rows."""
        np.save(self._journal, np.reshape(self._batches, (-1, 3)))


class DeviceBackend(BatchedBackend):
    def load_runtime(self, config: Config, instance: Instance) -> None:
        self._device = Device(config)

    def run(self, inputs: dict[str, Array], output_names: list[str]) -> list[Array]:
        self._device.run(len(inputs["X"]))
        return [answer(inputs["X"])]

    def close(self) -> None:
        self._device.close()
