"""Loads and unloads models by name: finds them, snapshots them, and takes ensembles' steps along.

A model is asked for by its name, and served under its key. The two differ only under --model-namespacing.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from trimaran.control.controller import Controller
from trimaran.control.loading.update import ModelUpdate, wait_for_node
from trimaran.control.state import Unavailable
from trimaran.control.storage.last_good import LastGoodStore
from trimaran.control.storage.wanted import WantedState
from trimaran.host.content_cache import ContentCache
from trimaran.model.errors import Code, ServingError, internal, invalid, unavailable
from trimaran.model.options import ServerOptions
from trimaran.repository.read import ModelSource, ReadOptions, check_step_versions
from trimaran.repository.repository_set import ModelOrigin, RepositorySet
from trimaran.repository.snapshot import Snapshot
from trimaran.repository.stores import is_model_name, open_repositories
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_NO_FILES: Mapping[str, bytes] = MappingProxyType({})
# Copies and downloads have threads of their own, and enough that a few slow ones hold up nothing else.
_MOST_READERS = 32
# Failures that are no fault of the model's files.
TRANSIENT_CODES = (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)


class _Unproved(Exception):
    """A version that has to pass a canary would be the first to serve."""


class _Take(NamedTuple):
    """What a load reads."""

    origin: ModelOrigin | None
    config_json: str
    files: Mapping[str, bytes]
    newest: int | None = None  # later versions are passed over
    kept: str = ""  # see `RepositorySet.take`


class Loader:
    def __init__(self, controller: Controller, wanted: WantedState, options: ServerOptions) -> None:
        repositories = open_repositories(
            options.repositories, ContentCache.of(options), options.control_dir / "journals"
        )
        self.repositories = RepositorySet(repositories, options.namespacing, is_cluster=controller.is_cluster)
        self.proved = LastGoodStore(controller.state, wanted, options)
        self.failures = controller.state.failures
        self.steps_needed: dict[str, set[str]] = {}  # by the ensembles that are loading, or whose last load failed
        self.awaiting_pool: set[str] = set()
        self.newest_trusted: Callable[[str], int | None] = lambda _: None  # see `Canaries.newest_trusted`
        self._controller = controller
        self._state = controller.state
        self._options = options
        self._readers = ThreadPoolExecutor(_MOST_READERS, "reader")
        self._listing: asyncio.Task[list[str]] | None = None
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._shared_loads: dict[str, asyncio.Task[None]] = {}  # see `begin`
        self._demanded: dict[str, asyncio.Task[None]] = {}
        self._rollouts: dict[str, asyncio.Task[None]] = {}
        self._turns: set[str] = set()
        self._queue: dict[str, None] = {}  # those that wait for a turn; only the first few are woken
        self._unloading: Counter[str] = Counter()

    async def in_repositories(self) -> list[str]:
        if not (self._listing and not self._listing.done() and any(self.repositories.errors.values())):
            self._listing = asyncio.create_task(self.read(self.repositories.names))
        return await asyncio.shield(self._listing)  # shared while a store is away, or callers would use up the readers

    async def read(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls what may wait long for a repository."""
        return await asyncio.get_running_loop().run_in_executor(self._readers, function, *arguments)

    def is_served(self, model: str) -> bool:
        return any(map(self._state.serving, self.repositories.possible_keys(model)))

    def begin(self, model: str, load: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """For the loads of start-up and of polls: they take turns, and an ensemble waits for its steps' loads."""
        return _tracked(self._shared_loads, model, load)

    async def load_on_demand(self, model: str) -> None:
        """Does nothing if the model serves. Callers at the same moment share one load. Raises ServingError."""
        if not self.is_served(model):
            try:
                await asyncio.shield(self._demanded.get(model) or _tracked(self._demanded, model, self.load(model)))
            except ServingError:
                if not self.is_served(model):  # or else an earlier version stands in
                    raise
                await self._controller.applied()

    async def load(self, model: str, config_json: str = "", files: Mapping[str, bytes] = _NO_FILES) -> None:
        """Returns once every follower serves the model. Raises ServingError."""
        self.stop_waiting(model)
        was_served = self.is_served(model)
        try:
            keys = await self._load(model, config_json, files)
        except ServingError:
            if not was_served:  # an earlier version may stand in
                self._state.requested.update(filter(self._state.serving, self.repositories.possible_keys(model)))
            raise
        self._state.requested.update(keys)
        if not files and (former := [key for key in self.repositories.possible_keys(model) if key not in keys]):
            retirement = spawn(self._retire(former))
            if model not in self._shared_loads:  # which its ensembles wait for
                await retirement
        await self._controller.applied()

    async def unload(self, model: str, unload_dependents: bool) -> list[str]:
        """Cancels the model's loads that have not ended. Returns its keys, and those of the steps that went too."""
        unloaded = []
        with self.cancelling_loads(model):
            for key in self.repositories.possible_keys(model):
                unloaded += await self._unload(key, unload_dependents)
        await self._controller.applied()
        return unloaded

    def stop_waiting(self, model: str) -> None:
        """A load that waits for a node gives way to a newer one."""
        for key in self.repositories.possible_keys(model):
            if key in self._controller.waiting:
                self._cancel_rollout(key)

    @contextmanager
    def cancelling_loads(self, model: str) -> Iterator[None]:
        keys = Counter(self.repositories.possible_keys(model))
        self._unloading += keys
        for key in keys:
            self._cancel_rollout(key)
        try:
            yield
        finally:
            self._unloading -= keys

    def _cancel_rollout(self, key: str) -> None:
        if (rollout := self._rollouts.get(key)) and not rollout.cancelling():
            rollout.cancel()

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def _unload(self, key: str, unload_dependents: bool) -> list[str]:
        async with self._lock(key):
            versions, steps = list(self._state.serving(key)), self._steps_of(key)
            self._state.requested.discard(key)
            self._forget_last_load(key)
            self._controller.unload(key)
            if versions:
                self._state.unavailable[key] = Unavailable("unloaded", versions)
                logger.info("unloading '%s'", key, extra={"model": key})
        unloaded = [key]
        if unload_dependents:
            needed = {step for other in self._state.models() for step in self._steps_of(other)}
            for step in steps - self._state.requested - needed:
                unloaded += await self._unload(step, unload_dependents)
        return unloaded

    async def _retire(self, keys: list[str]) -> None:
        """The keys that a model had before its name came to be shared, or ceased to be. Its ensembles move first."""
        for key in keys:
            if self._state.serving(key):
                movable = set(self._users_of(key)) - self._state.overridden
                await _outcomes(self._load(user, "", _NO_FILES) for user in sorted(movable))
                if users := self._users_of(key):
                    logger.warning(
                        "'%s' stays loaded for %s; load those again, and then it", key, users, extra={"model": key}
                    )
                    continue
                await self._unload(key, False)
            self._state.unavailable.pop(key, None)

    def _users_of(self, key: str) -> list[str]:
        return [other for other in self._state.models() if key in self._steps_of(other)]

    def _forget_last_load(self, key: str) -> None:
        self._state.missing.discard(self.repositories.name_of(key))
        self._state.overridden.discard(key)
        self.failures.pop(key, None)
        self.steps_needed.pop(key, None)

    async def _load(self, model: str, config_json: str, files: Mapping[str, bytes]) -> list[str]:
        """Returns the keys that the model is served under."""
        with self._loading(model):
            try:
                origins = await self._find(model, is_sent=bool(files))
                loads = (self._load_key(key, _Take(origin, config_json, files)) for key, origin in origins.items())
                if failure := next(filter(None, await _outcomes(loads)), None):
                    raise failure
            except ServingError as error:
                self._refuse_if_stopping(model)  # which is then why its workers went
                raise load_failure(model, error) from None
        return list(origins)

    async def _find(self, model: str, is_sent: bool) -> Mapping[str, ModelOrigin | None]:
        if not is_model_name(self.repositories.name_of(model)):
            raise invalid("that cannot be a model's name, which is the name of one folder and starts with no dot")
        if is_sent:
            return {model: None}
        try:
            origins = await self.read(self.repositories.find, model)
        except ServingError as error:
            if error.code == Code.INTERNAL or self.is_served(model):  # so that the model is known to exist
                self._note_failure(model, error, [])
            raise
        if not origins:
            raise internal(f"there is no folder named '{model}' in {', '.join(self._options.repositories)}")
        return {origin.key: origin for origin in origins}

    async def _load_key(self, key: str, take: _Take) -> None:
        try:
            if self._state.serving(key):
                await self._load_versions(key, take, heeds_rewritten=not self._options.polling)
            else:
                await self._load_afresh(key, take)
        finally:
            await self.proved.keep(key)

    async def _load_afresh(self, key: str, take: _Take) -> None:
        """As after a restart: what served before goes first if the newest files need a canary, or if they fail."""
        origin = take.origin
        record = await self.proved.recall(key, origin.address if origin else "", origin.journal if origin else None)
        if origin and record and record.files and record.config == take.config_json:
            await self._try_earlier(key, take._replace(kept=record.files))
        proved = record.version if record else self.newest_trusted(key)
        if proved is None or self._state.serving(key):
            return await self._load_versions(key, take)
        try:
            await self._load_versions(key, take, proved=proved)
        except _Unproved:
            await self._try_earlier(key, take._replace(newest=proved))
            await self._load_versions(key, take)
        except ServingError as error:
            tried = why.versions if (why := self._state.unavailable.get(key)) else []
            if error.code not in TRANSIENT_CODES and max(tried, default=proved + 1) > proved:
                await self._try_earlier(key, take._replace(newest=proved))
                self._note_failure(key, error, tried)
            raise

    async def _try_earlier(self, key: str, take: _Take) -> None:
        try:
            await self._load_versions(key, take)
        except ServingError as error:
            if error.code in TRANSIENT_CODES:
                raise
            logger.warning("'%s' cannot begin with what it served before: %s", key, error.message, extra={"model": key})

    async def _load_versions(
        self, key: str, take: _Take, *, proved: int | None = None, heeds_rewritten: bool = False
    ) -> None:
        with self._loading(key):
            async with self._lock(key):
                source = None
                folder = self._controller.snapshots_dir / f"{self._state.epoch}.{self._state.new_id()}"
                snapshot = Snapshot(folder / self.repositories.name_of(key), override=take.config_json)
                try:
                    source = await self._take(key, take, snapshot, heeds_rewritten)
                    if proved is not None and source.settings.canary and max(source.versions) > proved:
                        raise _Unproved
                    await self._load_steps(source)
                    await self._roll_out(source, snapshot)
                except ServingError as error:
                    if source or take.origin:
                        self._note_failure(key, error, source.versions if source else [])
                    raise
                finally:
                    self._controller.release_snapshot(snapshot.folder)
                self._state.unavailable.pop(key, None)
                self._forget_last_load(key)
                if take.config_json:
                    self._state.overridden.add(key)

    @contextmanager
    def _loading(self, model: str) -> Iterator[None]:
        self._controller.loading[model] += 1
        self._controller.changed()
        try:
            yield
        finally:
            self._controller.loading -= Counter([model])
            self._controller.changed()

    def _note_failure(self, key: str, error: ServingError, versions: list[int]) -> None:
        self.failures[key] = error.message
        if not self._state.serving(key):
            self._state.unavailable[key] = Unavailable(error.message, versions)

    def _refuse_if_stopping(self, model: str) -> None:
        if self._controller.is_stopping:
            raise unavailable(f"Server is stopping, and does not load '{model}'")

    async def _take(self, key: str, take: _Take, snapshot: Snapshot, heeds_rewritten: bool) -> ModelSource:
        options, read_options = self._options, replace(await self._read_options(), newest_version=take.newest)
        earlier = {revision.folder for revision in self._state.live(key)}

        def fill() -> ModelSource:
            snapshot.follow(earlier)
            if take.origin:
                source = self.repositories.snapshot_model(
                    take.origin, snapshot, read_options, take.config_json, take.kept
                )
            else:
                source = self.repositories.snapshot_upload(take.files, snapshot, read_options, take.config_json)
            snapshot.seal(heeds_rewritten=heeds_rewritten)
            return source

        try:
            source = await self.read(fill)
        except OSError as error:
            fix = "enlarge --state-dir" if options.work_dir else "set TMPDIR to move it"
            raise unavailable(f"cannot copy its files to {options.control_dir} ({fix}): {error}") from None
        for warning in source.warnings:
            logger.warning("%s", warning, extra={"model": source.name})
        return source

    async def _load_steps(self, source: ModelSource) -> None:
        if not (steps := {step.model_name for step in source.config.ensemble_scheduling.step}):
            return
        self.steps_needed[source.name] = steps
        if self._leads_to(steps, source.name):
            location = source.config_location.at("ensemble_scheduling")
            raise location.error("circular dependency between ensembles: its steps lead back to it")
        stored = await self.read(self.repositories.stored, steps)
        for step, error in zip(stored, await _outcomes(map(self._load_step, stored)), strict=True):
            if error and not self._state.serving(step):
                raise invalid(f"ensemble '{source.name}' depends on '{step}': {error.message}")
        if steps.difference(stored):  # the error can suggest a model that is not loaded
            await _outcomes(map(self._load_step, steps.difference(stored).intersection(self._shared_loads)))
            known = {*await self.in_repositories(), *filter(self._state.serving, steps)}
            check_step_versions(source, {model: self._state.serving(model) for model in sorted(known)})

    async def _load_step(self, key: str) -> None:
        if shared_load := self._shared_loads.get(self.repositories.name_of(key)):
            await asyncio.shield(shared_load)
        elif self._options.polling:  # only a poll knows whether the step's files are whole
            if not self._state.serving(key):
                raise invalid(self.failures.get(key, "it is not loaded yet"))
        elif not (self._state.serving(key) and key in self._state.overridden):
            await self._load(key, "", _NO_FILES)

    def _leads_to(self, keys: set[str], target: str) -> bool:
        seen: set[str] = set()
        while keys := keys - seen:
            seen |= keys
            loading = {key: self.steps_needed.get(key) for key in keys if key in self._controller.loading}
            keys = {step for key in keys for step in loading.get(key) or self._steps_of(key)}
        return target in seen

    def _steps_of(self, key: str) -> set[str]:
        revisions = self._state.serving(key).values()
        return {step.model_name for revision in revisions for step in revision.config.ensemble_scheduling.step}

    async def _roll_out(self, source: ModelSource, snapshot: Snapshot) -> None:
        if source.name not in self._unloading:
            rollout = _tracked(self._rollouts, source.name, self._roll_out_in_turn(source, snapshot))
            await asyncio.wait([rollout])
            if not rollout.cancelled():
                return rollout.result()
        is_unloaded = source.name in self._unloading
        raise unavailable(
            "it was unloaded before it had loaded" if is_unloaded else "a newer load has replaced this one"
        )

    async def _roll_out_in_turn(self, source: ModelSource, snapshot: Snapshot) -> None:
        key = source.name
        try:
            if source.settings.pool:
                self.awaiting_pool.add(key)
            await wait_for_node(self._controller, source)
            self.awaiting_pool.discard(key)
            if self.repositories.name_of(key) in self._shared_loads:
                self._queue[key] = None
                await self._controller.until(lambda: self._has_turn(key), key)
                del self._queue[key]
                self._turns.add(key)
            await self._roll_out_with_retries(source, snapshot)
        finally:
            self.awaiting_pool.discard(key)
            self._turns.discard(key)
            self._queue.pop(key, None)
            self._controller.changed(*islice(self._queue, self._options.parallel_loads))
        logger.info("loaded '%s', version %s", key, ", ".join(map(str, source.versions)), extra={"model": key})

    def _has_turn(self, key: str) -> bool:
        # A model that a loading one has called goes at once, or the two would wait for each other.
        return len(self._turns) < self._options.parallel_loads or key in self._controller.awaited

    async def _roll_out_with_retries(self, source: ModelSource, snapshot: Snapshot) -> None:
        for retries_left in range(self._options.load_retries, -1, -1):
            self._refuse_if_stopping(source.name)
            try:
                await ModelUpdate(self._controller, source, snapshot, await self._read_options()).run()
                return
            except ServingError as error:
                if not retries_left or self._controller.is_stopping:
                    raise
                logger.warning(
                    "loading '%s' again, after: %s", source.name, error.message, extra={"model": source.name}
                )

    async def _read_options(self) -> ReadOptions:
        options, gpu_ids = self._options, await self._controller.gpu_ids()
        return ReadOptions(options.config_name, options.auto_complete, gpu_ids, options.gpu_models_on_cpu)


def load_failure(model: str, error: ServingError) -> ServingError:
    """Logs the error, and words it as Triton does: clients match on both of its wordings."""
    if error.code == Code.INTERNAL:
        message = f"failed to load '{model}', failed to poll from model repository: {error.message}"
    else:
        message = f"load failed for model '{model}': {error.message}"
    logger.error("%s", message, extra={"model": model})
    return ServingError(error.code, message)


def _tracked(tasks: dict[str, "asyncio.Task[None]"], key: str, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """A task that is in `tasks` until it has ended."""
    task = tasks[key] = asyncio.create_task(work)
    task.add_done_callback(lambda _: tasks.get(key) is task and tasks.pop(key))
    return task


async def _outcomes(loads: Iterable[Coroutine[Any, Any, object]]) -> list[ServingError | None]:
    """Runs them all to their ends, at once."""
    outcomes = await asyncio.gather(*loads, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not isinstance(outcome, ServingError):
            raise outcome
    return [outcome if isinstance(outcome, ServingError) else None for outcome in outcomes]
