"""A repository of links, through which control loads SageMaker's folders under the names that SageMaker chose.

Two archives may well use the same names, so an ensemble's step STEP in the model NAME is served as NAME.STEP.
Everything here blocks.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format

from trimaran.model.errors import invalid
from trimaran.model.text_files import decode, has_undecoded_bytes
from trimaran.repository.config.text import READ_AS_WINDOWS_1252, as_windows_1252, tidy
from trimaran.wire.proto.model_config_pb2 import ModelConfig

logger = logging.getLogger(__name__)

_CONFIG = "config.pbtxt"
_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class SageMakerRepository:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def urls(self) -> dict[str, str]:
        names = sorted(record.stem[1:] for record in self._folder.glob(".*.json"))
        return {name: url for name in names if (url := self.url(name))}

    def url(self, name: str) -> str | None:
        return self._read_record(name)[0]

    def members(self, name: str) -> list[str]:
        """The model, and then its steps."""
        return self._read_record(name)[1]

    def add(self, name: str, url: str, is_served: Callable[[str], bool]) -> None:
        """Raises ServingError, and `remove` then clears up."""
        if not _NAME.fullmatch(name):
            raise invalid("'model_name' must be up to 128 letters, digits, dots, hyphens and underscores")
        try:
            configs = {folder: _read_config(folder) for folder in _model_folders(Path(url))}
            main = _main_model(url, configs)
            names = {main.name: name} | {each.name: f"{name}.{each.name}" for each in configs if each != main}
            if taken := [each for each in names.values() if is_served(each) or (self._folder / each).exists()]:
                raise invalid(f"there is a model named '{taken[0]}' already; choose another 'model_name'")
            self._record(name).write_text(json.dumps([url, list(names.values())]))
            for folder, config in configs.items():
                self._link(folder, config, names)
        except OSError as error:
            raise invalid(f"cannot load from '{url}': {error.strerror}; 'url' must be a model's folder") from None

    def remove(self, name: str) -> None:
        if members := self.members(name):
            for member in members:
                shutil.rmtree(self._folder / member, ignore_errors=True)
            self._record(name).unlink(missing_ok=True)

    def _link(self, original: Path, config: ModelConfig | None, names: dict[str, str]) -> None:
        folder = self._folder / names[original.name]
        folder.mkdir()
        for entry in original.iterdir():
            if entry.name != _CONFIG:
                (folder / entry.name).symlink_to(entry)
        if config is not None:
            config.name = folder.name
            for step in config.ensemble_scheduling.step:
                step.model_name = names.get(step.model_name, step.model_name)
            (folder / _CONFIG).write_text(text_format.MessageToString(config), "utf-8")

    def _record(self, name: str) -> Path:
        return self._folder / f".{name}.json"

    def _read_record(self, name: str) -> tuple[str | None, list[str]]:
        if _NAME.fullmatch(name):
            with suppress(FileNotFoundError, ValueError):
                url, members = json.loads(self._record(name).read_bytes())
                return url, members
        return None, []


def _model_folders(folder: Path) -> list[Path]:
    """The folder itself, or those in it."""
    if _is_model(folder):
        return [folder]
    return [each for each in sorted(folder.iterdir()) if each.name[0] != "." and each.is_dir() and _is_model(each)]


def _is_model(folder: Path) -> bool:
    return any(each.name == _CONFIG or (each.name.isdecimal() and each.is_dir()) for each in folder.iterdir())


def _read_config(folder: Path) -> ModelConfig | None:
    file = folder / _CONFIG
    try:
        if has_undecoded_bytes(text := tidy(decode(file.read_bytes(), file))):
            logger.warning("'%s' %s", file, READ_AS_WINDOWS_1252)
        return text_format.Parse(as_windows_1252(text), ModelConfig())
    except FileNotFoundError:
        return None
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise invalid(f"failed to read text proto from '{file}': {error}") from None


def _main_model(url: str, configs: dict[Path, ModelConfig | None]) -> Path:
    steps = {step.model_name for config in configs.values() if config for step in config.ensemble_scheduling.step}
    found = [folder for folder in configs if folder.name not in steps]
    if len(found) != 1:
        names = [folder.name for folder in found] or "none"
        raise invalid(f"'{url}' must hold one model, or one ensemble with its steps, but it has {names}")
    return found[0]
