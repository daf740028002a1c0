"""From a model's name and version to whatever serves it."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from trimaran.model.errors import Code, ServingError

LATEST = -1

T = TypeVar("T")


class VersionTable(Generic[T]):
    def __init__(self, entries: Iterable[tuple[str, int, T]]) -> None:
        self.models: dict[str, dict[int, T]] = {}  # versions in rising order
        for model, version, target in sorted(entries, key=lambda entry: entry[:2]):
            self.models.setdefault(model, {})[version] = target
        self._latest = {model: versions[max(versions)] for model, versions in self.models.items()}

    def find(self, model: str, version: int = LATEST) -> T:
        try:
            return self._latest[model] if version == LATEST else self.models[model][version]
        except KeyError:
            raise self._unknown(model, version) from None

    def _unknown(self, model: str, version: int) -> ServingError:
        if model in self.models:
            served = ", ".join(map(str, self.models[model]))
            problem = f"'{model}' version {version} is not found; the versions served are {served}"
        else:
            problem = f"'{model}' is not found; the repository index lists the models and their states"
        return ServingError(Code.NOT_FOUND, f"Request for unknown model: {problem}")
