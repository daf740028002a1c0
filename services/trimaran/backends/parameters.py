"""What every runtime reads from a config: where the model's file is, and its `parameters` as typed values."""

import math
from collections.abc import Collection
from pathlib import Path

from trimaran.backends.interface import Config, Model
from trimaran.model.errors import ServingError, invalid

_DEFAULT_MAX_BATCH_SIZE = 4
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def load_error(model: Model, problem: str) -> ServingError:
    return invalid(f"unable to load model '{model.name}', {problem}")


def model_path(model: Model, config: Config, default_filename: str, *, inside_folder: str = "") -> Path:
    """The model's file or folder, which exists. If it is a folder, `inside_folder` names the file to take from it."""
    path: Path = model.version_folder / (config.get("default_model_filename") or default_filename)
    if inside_folder and path.is_dir():
        path /= inside_folder
    if not path.exists():
        raise invalid(
            f"unable to find '{path.relative_to(model.folder)}' for model '{model.name}': "
            "add the file, or name another one in default_model_filename"
        )
    return path


class Parameters:
    """A config's `parameters`, laid over the backend's `--backend-config` options."""

    def __init__(self, model: Model, config: Config) -> None:
        self._model_name = model.name
        self.values: dict[str, str] = {
            **model.backend_options,
            **{key: value["string_value"] for key, value in config.get("parameters", {}).items()},
        }

    def __contains__(self, key: str) -> bool:
        return key in self.values

    @property
    def default_max_batch_size(self) -> int:
        """What auto-complete gives a model that can batch."""
        return self.count("default-max-batch-size", _DEFAULT_MAX_BATCH_SIZE)

    def text(self, key: str, default: str = "") -> str:
        return self.values.get(key, default).strip()

    def count(self, key: str, default: int) -> int:
        text = self.text(key, str(default))
        if not text.isdecimal():
            raise self._error(key, "a whole number, 0 or more")
        return int(text)

    def number(self, key: str, default: float, lowest: float = -math.inf, highest: float = math.inf) -> float:
        try:
            number = float(self.text(key, str(default)))
        except ValueError:
            raise self._error(key, "a number") from None
        if not lowest <= number <= highest:
            raise self._error(key, f"a number from {lowest:g} to {highest:g}")
        return number

    def switch(self, key: str, default: bool) -> bool:
        state = _SWITCHES.get(self.text(key, str(default)).lower())
        if state is None:
            raise self._error(key, "true or false (or 1 or 0)")
        return state

    def choice(self, key: str, choices: Collection[str], default: str = "") -> str:
        """One of `choices`, spelt as it is there, whatever the case of the value."""
        if key not in self:
            return default
        for choice in choices:
            if choice.lower() == self.text(key).lower():
                return choice
        raise self._error(key, f"one of {', '.join(choices)}")

    def _error(self, key: str, expected: str) -> ServingError:
        return invalid(f"{key} of model '{self._model_name}' must be {expected}, not '{self.text(key)}'")
