"""The models of the last catalog, as requests look them up."""

from collections.abc import Sequence
from typing import Any

from trimaran.model.errors import Code, ServingError, invalid, unavailable
from trimaran.model.routes import LATEST, Routes
from trimaran.model.signature import Signature
from trimaran.wire.config_json import config_to_dict
from trimaran.wire.proto.control_pb2 import Catalog, Revision

_KEPT_REPLY_HEADS = 1024


class Model:
    """One version of a model, in the revision that serves it."""

    __slots__ = ("name", "reply_heads", "revision", "revision_id", "signature", "version")

    def __init__(self, revision: Revision) -> None:
        self.revision = revision
        self.revision_id = revision.id
        self.name = revision.model
        self.version = str(revision.version)
        self.signature = Signature(config_to_dict(revision.config))
        self.reply_heads: dict[Any, Any] = {}  # see `remember`

    def remember(self, key: object, head: Any) -> Any:
        """Keep the encoded part of a reply that depends only on the layout of its outputs."""
        if len(self.reply_heads) >= _KEPT_REPLY_HEADS:
            self.reply_heads.clear()
        self.reply_heads[key] = head
        return head


class Models:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.all: list[Model] = []  # by name, then version
        self._routes: Routes[Model] = Routes(())
        self._by_spelling: dict[tuple[str, str], Model] = {}

    def apply(self, catalog: Catalog) -> None:
        known = {model.revision_id: model for model in self.all}
        entries = []
        for revision in catalog.revisions:
            if revision.phase == Revision.PHASE_SERVING:
                model = known.get(revision.id) or Model(revision)
                model.revision = revision
                entries.append((revision.model, revision.version, model))
        self.catalog = catalog
        self._routes = Routes(entries)
        self.all = [model for versions in self._routes.models.values() for model in versions.values()]
        self._by_spelling = {(model.name, spelling): model for model in self.all for spelling in ("", model.version)}

    def find(self, name: str, version: str) -> Model:
        """An empty version is the latest. Raises ServingError."""
        return self._by_spelling.get((name, version)) or self._find_or_explain(name, parse_version(version))

    def versions(self, name: str) -> list[Model]:
        return list(self._routes.models.get(name, {}).values())

    def labels(self, model: Model, output: str) -> Sequence[str]:
        """An ensemble's output has the labels of the step that makes it, unless it has its own."""
        if output in model.revision.labels:
            return model.revision.labels[output].names
        for step in model.revision.config.ensemble_scheduling.step:
            for step_output, tensor in step.output_map.items():
                if tensor == output:
                    return self.labels(self._find_or_explain(step.model_name, step.model_version), step_output)
        return ()

    def _find_or_explain(self, name: str, version: int) -> Model:
        try:
            return self._routes.find(name, version)
        except ServingError:
            unknown = f"Request for unknown model: '{name}'"
            if not self.catalog.number:
                raise unavailable("Server not ready: it is starting; try again shortly") from None
            if name in self.catalog.loading and name not in self._routes.models:
                raise unavailable(f"{unknown} is still loading; try again shortly") from None
            if name in self.catalog.unavailable:
                why = "the repository index says why"
                if version in self.catalog.unavailable[name].numbers:
                    raise unavailable(f"{unknown} version {version} is not at ready state; {why}") from None
                if version == LATEST:
                    raise ServingError(Code.NOT_FOUND, f"{unknown} has no available versions; {why}") from None
            raise


def parse_version(version: str) -> int:
    if version in ("", "-1"):
        return LATEST
    if not (version.isascii() and version.isdigit() and len(version) <= 19):
        is_negative = version[0] == "-" and version[1:].isdigit()
        problem = (
            "invalid model version specified"
            if is_negative
            else "failed to get model version from specified version string"
        )
        raise invalid(f"{problem} '{version}'; give a whole number, or nothing for the latest")
    return int(version)
