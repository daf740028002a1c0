"""A made-up inventory of GPUs, behind a fake of NVML. `site/` also holds the `ballast` backend, which fills them."""

import json
import os
from pathlib import Path
from uuid import UUID

from tests.support import fake_gpu

SITE = Path(__file__).with_name("site")
MIB = 1 << 20


def uuid_of(index):
    """The same as in the fake of CUDA."""
    return f"GPU-{UUID(int=index)}"


class MadeUpGpus:
    """Each card is a dict of how it differs from the usual one. None is a fact that it does not report."""

    def __init__(self, folder, *cards):
        self.folder = folder
        usual = {"name": "Made-up GPU", "capability": [8, 0], "total_bytes": 1000 * MIB}
        usual |= {"busy_percent": 0, "power_mw": 50_000, "power_limit_mw": 300_000, "energy_mj": 9_000_000}
        self._cards = [usual | {"uuid": uuid_of(index)} | card for index, card in enumerate(cards)]
        folder.mkdir(exist_ok=True)
        self._write(self._cards)

    def change(self, index, **facts):
        self._cards[index] |= facts
        self._write(self._cards)

    def fail_to_start(self, nvml_error):
        self._write(nvml_error)

    def environment(self, **cuda):
        """Gives a server these GPUs, in NVML and in the fake of CUDA, whose options are `cuda`."""
        variables = fake_gpu.environment(gpus=len(self._cards), **cuda)
        path = os.pathsep.join([str(SITE), variables["PYTHONPATH"]])
        return variables | {"PYTHONPATH": path, "FAKE_NVML": str(self.folder)}

    def _write(self, content):
        (draft := self.folder / "draft").write_text(json.dumps(content))
        draft.replace(self.folder / "gpus.json")
