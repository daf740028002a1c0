"""One change to one model: inspect, load, warm, switch. If any step fails, what was served before is served still."""

import json
from collections.abc import Callable, Iterable
from copy import deepcopy
from time import monotonic

import msgspec

from trimaran.control.config.backends import is_ensemble
from trimaran.control.controller import Controller
from trimaran.control.gpu_pool import instance_bytes
from trimaran.control.placement import Demand, Wanted, wanted_instances
from trimaran.control.repository import (
    ModelSource,
    ReadOptions,
    check_ensemble,
    check_step_versions,
    finalize_config,
    finalize_settings,
    read_labels,
)
from trimaran.control.snapshot import Snapshot
from trimaran.control.state import DRAINING, INSPECTING, LOADING, SERVING, Place, Revision, Slot
from trimaran.model.errors import invalid, unavailable
from trimaran.wire.config_json import config_from_dict
from trimaran.wire.proto.model_config_pb2 import ModelConfig


class Rollout:
    """A version whose digest has not changed keeps its revision, and only gains or loses instances."""

    def __init__(
        self, controller: Controller, source: ModelSource, snapshot: Snapshot, options: ReadOptions, cpus: int
    ) -> None:
        self._controller = controller
        self._state = controller.state
        self._source = source
        self._snapshot = snapshot
        self._options = options
        self._cpus = cpus
        self._new: list[Revision] = []
        self._kept: dict[Revision, ModelConfig] = {}  # each with the config that it gets at the switch
        self._added: list[tuple[Revision, Slot]] = []
        self._places: dict[int, list[Place]] = {}  # by version

    async def run(self) -> None:
        """Raises ServingError."""
        source, controller = self._source, self._controller
        wanted = wanted_instances(source, self._options)
        settled = {version: self._settled_places(version, wanted) for version in source.versions}
        demands = [
            Demand(each.device_ids, instance_bytes(source, version))
            for version in source.versions
            for each in wanted
            if each not in settled[version]
        ]
        async with controller.gpus.admit(source.name, demands, lambda: source.name in controller.awaited) as gpu_ids:
            chosen = iter(gpu_ids)
            for version, places in settled.items():
                self._places[version] = [places.get(each) or each.on(next(chosen)) for each in wanted]
            await self._load(gpu_ids)

    def _settled_places(self, version: int, wanted: list[Wanted]) -> dict[Wanted, Place]:
        """Of those that take no new GPU memory: they run already, or not on a GPU."""
        current = self._unchanged(version)
        running = {slot.place for slot in current.slots if slot.is_proven and not slot.retiring} if current else set()
        return {
            each: place
            for each in wanted
            for place in map(each.on, each.device_ids)
            if place.kind != "GPU" or place in running
        }

    def _unchanged(self, version: int) -> Revision | None:
        current, config = self._state.serving(self._source.name).get(version), self._source.config
        # An ensemble's config also depends on its steps', and it costs nothing to load again.
        if current and current.digest == self._snapshot.digest(config, version) and not is_ensemble(config):
            return current
        return None

    async def _load(self, gpu_ids: Iterable[int]) -> None:
        started_s = monotonic()
        members = self._members()
        try:
            self._begin(members)
            await self._wait(lambda: all(each.completed_config_json for each in self._inspecting()))
            for revision in self._inspecting():
                self._finalize(revision, config_from_dict(json.loads(revision.completed_config_json)), members)
            await self._wait(lambda: all(slot.is_proven for _, slot in self._added))
            await self._controller.gpus.check_load_limits(gpu_ids)
            await self._controller.applied()  # no gateway may name a revision that its scheduler has not heard of
            self._raise_if_abandoned()
        except BaseException:
            self._undo()
            raise
        self._switch(monotonic() - started_s)

    def _members(self) -> dict[str, ModelConfig]:
        steps = self._source.config.ensemble_scheduling.step
        if not steps:
            return {}
        serving = {step.model_name: found for step in steps if (found := self._state.serving(step.model_name))}
        check_step_versions(self._source, serving)
        members = {name: versions[max(versions)].config for name, versions in serving.items()}
        check_ensemble(self._source, members)
        return members

    def _begin(self, members: dict[str, ModelConfig]) -> None:
        source = self._source
        for version in source.versions:
            if current := self._unchanged(version):
                self._keep(current)
                continue
            digest = self._snapshot.digest(source.config, version)
            folder, config_bytes = str(self._snapshot.folder), source.config.SerializeToString()
            revision = Revision(self._state.new_id(), source.name, version, INSPECTING, folder, digest, config_bytes)
            self._state.revisions[revision.id] = revision
            self._new.append(revision)
            if self._options.auto_complete and not is_ensemble(source.config):
                self._fill(revision, self._plan(version)[:1])
            else:
                self._finalize(revision, source.config, members)

    def _keep(self, revision: Revision) -> None:
        config, wanted = revision.config, self._source.config
        del config.instance_group[:]
        config.instance_group.extend(deepcopy(group) for group in wanted.instance_group)
        config.version_policy.CopyFrom(wanted.version_policy)
        self._kept[revision] = finalize_config(self._source, config, self._options)
        for slot in revision.slots:
            slot.retiring |= not slot.is_proven  # left by a load that ended with the previous control
        self._fill(revision, self._plan(revision.version))

    def _finalize(self, revision: Revision, completed: ModelConfig, members: dict[str, ModelConfig]) -> None:
        config = finalize_config(self._source, completed, self._options, members=members)
        revision.settings_json = msgspec.json.encode(finalize_settings(self._source, config)).decode()
        revision.labels = read_labels(self._snapshot.folder, config)
        revision.config_bytes, revision.completed_config_json = config.SerializeToString(), ""
        revision.phase = LOADING
        self._fill(revision, self._plan(revision.version))

    def _plan(self, version: int) -> list[Slot]:
        """A model's instances share the CPUs equally, unless its trimaran.yaml gives each a number of threads."""
        places = self._places[version]
        return [Slot(place, self._source.settings.threads or max(1, self._cpus // len(places))) for place in places]

    def _fill(self, revision: Revision, wanted: list[Slot]) -> None:
        filled = {slot.place for slot in revision.slots if not slot.retiring}
        for slot in wanted:
            if slot.place not in filled:
                revision.slots.append(slot)
                self._added.append((revision, slot))

    def _inspecting(self) -> list[Revision]:
        return [revision for revision in self._new if revision.phase == INSPECTING]

    async def _wait(self, condition: Callable[[], bool]) -> None:
        def failures() -> list[str]:
            return [
                f"version {revision.version} is at UNAVAILABLE state: {slot.problem}"
                for revision, slot in self._added
                if slot.problem and not slot.is_proven
            ]

        self._controller.changed()
        await self._controller.until(lambda: self._is_abandoned() or failures() or condition())
        self._raise_if_abandoned()
        if problems := failures():
            raise invalid(problems[0])

    def _is_abandoned(self) -> bool:
        return any(revision.phase == DRAINING for revision in (*self._new, *self._kept))

    def _raise_if_abandoned(self) -> None:
        if self._is_abandoned():
            raise unavailable("the server is stopping")

    def _undo(self) -> None:
        for _, slot in self._added:
            slot.retiring = True
        for revision in self._new:
            self._controller.reconciler.abandon(revision)
        self._controller.changed()

    def _switch(self, duration_s: float) -> None:
        for revision in self._state.serving(self._source.name).values():
            if revision not in self._kept:
                revision.phase = DRAINING
        for revision in self._new:
            revision.phase, revision.load_duration_s = SERVING, duration_s
        for revision, config in self._kept.items():
            revision.config_bytes = config.SerializeToString()
            for slot in revision.slots:
                slot.retiring = slot.retiring or slot.place not in self._places[revision.version]
