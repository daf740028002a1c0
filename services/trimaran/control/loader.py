"""Loads and unloads models by name: finds them, snapshots them, and takes ensembles' steps along."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import MappingProxyType
from weakref import WeakValueDictionary

from trimaran.cluster.cpus import usable_cpus
from trimaran.control.config.place import unreadable
from trimaran.control.controller import Controller
from trimaran.control.repository import (
    ModelSource,
    ReadOptions,
    check_step_versions,
    find_models,
    is_litter,
    read_model,
    version_folders,
)
from trimaran.control.rollout import Rollout
from trimaran.control.snapshot import Snapshot
from trimaran.control.state import DRAINING, Absence
from trimaran.model.errors import Code, ServingError, internal, invalid, unavailable
from trimaran.model.options import ServerOptions

logger = logging.getLogger(__name__)

_NO_FILES: Mapping[str, bytes] = MappingProxyType({})


class Loader:
    def __init__(self, controller: Controller, options: ServerOptions) -> None:
        self._controller = controller
        self._state = controller.state
        self._options = options
        self._read_options = ReadOptions(
            options.config_name, options.auto_complete, controller.gpus.ids, options.gpu_models_on_cpu
        )
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._steps_awaited: dict[str, set[str]] = {}  # by the ensembles that are loading
        self._startup_loads: dict[str, asyncio.Task[None]] = {}
        self._rollouts = 0

    async def in_repositories(self) -> dict[str, list[Path]]:
        return await asyncio.to_thread(find_models, [Path(folder) for folder in self._options.repositories])

    async def load_at_startup(self, models: Iterable[str]) -> None:
        """Leaves the models that fail in `state.missing`."""
        loads = self._startup_loads = {model: asyncio.create_task(self.load(model)) for model in models}
        try:
            outcomes = await asyncio.gather(*loads.values(), return_exceptions=True)
        finally:
            self._startup_loads = {}
        for model, outcome in zip(loads, outcomes, strict=True):
            if isinstance(outcome, ServingError):
                self._state.missing.add(model)
            elif outcome is not None:
                raise outcome

    async def load(self, model: str, config_json: str = "", files: Mapping[str, bytes] = _NO_FILES) -> None:
        """Returns once every follower serves the model. Raises ServingError."""
        await self._load(model, config_json, files)
        self._state.requested.add(model)
        await self._controller.applied()

    async def load_on_demand(self, model: str) -> None:
        """Loads a model that a request has named, unless it serves already. Raises ServingError."""
        if not self._state.serving(model):
            await self.load(model)

    async def unload(self, model: str, unload_dependents: bool) -> None:
        async with self._lock(model):
            serving = self._state.serving(model)
            steps = self._steps_of(model)
            self._state.requested.discard(model)
            self._state.missing.discard(model)
            for revision in serving.values():
                revision.phase = DRAINING
            if serving:
                self._state.absences[model] = Absence("unloaded", list(serving))
                logger.info("unloading '%s'", model)
        if unload_dependents:
            models = {revision.model for revision in self._state.revisions.values()}
            for step in steps - self._state.requested - {step for other in models for step in self._steps_of(other)}:
                await self.unload(step, unload_dependents)
        await self._controller.applied()

    def _lock(self, model: str) -> asyncio.Lock:
        return self._locks.setdefault(model, asyncio.Lock())

    async def _load(self, model: str, config_json: str, files: Mapping[str, bytes]) -> None:
        source = None
        self._controller.loading[model] += 1
        try:
            async with self._lock(model), self._snapshot(model) as snapshot:
                source = await self._read(snapshot, config_json, files)
                for warning in source.warnings:
                    logger.warning("%s", warning)
                await self._load_steps(source)
                await self._roll_out(source, snapshot)
                self._state.absences.pop(model, None)
                self._state.missing.discard(model)
                self._state.overridden.discard(model)
                if config_json:
                    self._state.overridden.add(model)
        except ServingError as error:
            self._refuse_if_stopping(model)  # which is then why its workers went
            # Clients match on both of Triton's wordings.
            if error.code == Code.INTERNAL:
                message = f"failed to load '{model}', failed to poll from model repository: {error.message}"
            else:
                message = f"load failed for model '{model}': {error.message}"
            logger.error("%s", message)
            if not self._state.serving(model) and (source or self._folders_of(model)):
                self._state.absences[model] = Absence(error.message, source.versions if source else [])
            raise ServingError(error.code, message) from None
        finally:
            self._controller.loading -= Counter([model])
            self._controller.changed()

    def _refuse_if_stopping(self, model: str) -> None:
        if self._controller.is_stopping:
            raise unavailable(f"Server is stopping, and does not load '{model}'")

    @asynccontextmanager
    async def _snapshot(self, model: str) -> AsyncIterator[Snapshot]:
        if not _is_name(model):
            raise invalid("that cannot be a model's name, which is the name of one folder and starts with no dot")
        snapshot = Snapshot(self._controller.snapshots_dir / f"{self._state.epoch}.{self._state.new_id()}" / model)
        try:
            yield snapshot
        finally:
            self._controller.release_snapshot(snapshot.folder)

    async def _read(self, snapshot: Snapshot, config_json: str, files: Mapping[str, bytes]) -> ModelSource:
        self._controller.changed()
        try:
            return await asyncio.to_thread(self._take, snapshot, config_json, files)
        except OSError as error:
            raise internal(
                f"cannot copy its files to {self._options.run_dir} (set TMPDIR to move it): {error}"
            ) from None

    def _take(self, snapshot: Snapshot, config_json: str, files: Mapping[str, bytes]) -> ModelSource:
        model = snapshot.folder.name
        if files:
            if not config_json:
                raise internal("files can be sent only together with a 'config' parameter")
            with unreadable():
                snapshot.write(files)
            return read_model(snapshot.folder, self._read_options, config_json=config_json, shown_as=Path(model))

        folders = self._folders_of(model)
        if not folders:
            raise internal(f"there is no folder named '{model}' in {', '.join(self._options.repositories)}")
        if len(folders) > 1:
            raise internal(f"model appears in two or more repositories: '{folders[0]}' and '{folders[1]}'; rename one")
        original = read_model(folders[0], self._read_options, config_json=config_json)
        snapshot.copy(folders[0], {str(each) for each in version_folders(folders[0]) if each not in original.versions})
        if original.config.backend == "python":
            snapshot.link_neighbours(folders[0])
        return read_model(snapshot.folder, self._read_options, config_json=config_json, shown_as=folders[0])

    def _folders_of(self, model: str) -> list[Path]:
        repositories = {Path(each).resolve(): Path(each) for each in self._options.repositories}.values()
        with suppress(OSError, ValueError):  # a name that the file system cannot hold
            return [each / model for each in repositories if _is_name(model) and (each / model).is_dir()]
        return []

    async def _load_steps(self, source: ModelSource) -> None:
        place = source.config_place.at("ensemble_scheduling")
        steps = self._steps_awaited[source.name] = {step.model_name for step in source.config.ensemble_scheduling.step}
        try:
            if self._leads_to(steps, source.name):
                raise place.error("circular dependency between ensembles: its steps lead back to it")
            loads = {step: self._load_step(step) for step in sorted(steps) if self._folders_of(step)}
            outcomes = await asyncio.gather(*loads.values(), return_exceptions=True)
        finally:
            del self._steps_awaited[source.name]
        for step, outcome in zip(loads, outcomes, strict=True):
            if isinstance(outcome, ServingError) and not self._state.serving(step):
                raise invalid(f"ensemble '{source.name}' depends on '{step}': {outcome.message}")
            if outcome is not None and not isinstance(outcome, ServingError):
                raise outcome
        if steps.difference(loads):  # the error can suggest a model that is not loaded
            known = {*await self.in_repositories(), *filter(self._state.serving, steps)}
            check_step_versions(source, {model: self._state.serving(model) for model in sorted(known)})

    async def _load_step(self, model: str) -> None:
        if startup_load := self._startup_loads.get(model):
            await asyncio.shield(startup_load)
        elif not (self._state.serving(model) and model in self._state.overridden):
            await self._load(model, "", _NO_FILES)

    def _leads_to(self, models: set[str], target: str) -> bool:
        seen: set[str] = set()
        while models := models - seen:
            seen |= models
            models = {step for model in models for step in self._steps_awaited.get(model) or self._steps_of(model)}
        return target in seen

    def _steps_of(self, model: str) -> set[str]:
        revisions = self._state.serving(model).values()
        return {step.model_name for revision in revisions for step in revision.config.ensemble_scheduling.step}

    async def _roll_out(self, source: ModelSource, snapshot: Snapshot) -> None:
        if source.name in self._startup_loads:
            # A model that a loading one has called goes at once, or the two would wait for each other.
            await self._controller.until(
                lambda: self._rollouts < self._options.parallel_loads or source.name in self._controller.awaited
            )
        self._rollouts += 1
        try:
            for retries_left in range(self._options.load_retries, -1, -1):
                self._refuse_if_stopping(source.name)
                try:
                    await Rollout(self._controller, source, snapshot, self._read_options, usable_cpus()).run()
                    break
                except ServingError as error:
                    if not retries_left or self._controller.is_stopping:
                        raise
                    logger.warning("loading '%s' again, after: %s", source.name, error.message)
        finally:
            self._rollouts -= 1
        logger.info("loaded '%s', version %s", source.name, ", ".join(map(str, source.versions)))


def _is_name(model: str) -> bool:
    return bool(model) and "/" not in model and "\0" not in model and not is_litter(model)
