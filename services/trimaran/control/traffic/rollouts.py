"""Publishes each model's split, and answers `trimaran rollout`."""

from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

from trimaran.control.activity import RecentActivity
from trimaran.control.controller import Controller
from trimaran.control.splits import is_plain, plan_split
from trimaran.control.state import CANDIDATE, Revision
from trimaran.control.storage.last_good import LastGoodStore
from trimaran.control.storage.wanted import WantedState
from trimaran.control.traffic.canaries import Canaries
from trimaran.control.traffic.probes import ProbeResults
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.wire.proto.control_pb2 import Catalog, RolloutRequest, RolloutStatus, Split

_BY_OPERATOR = "an operator said so"


class Rollouts:
    def __init__(
        self,
        controller: Controller,
        wanted: WantedState,
        activity: RecentActivity,
        proved: LastGoodStore,
        reload: Callable[[str], Awaitable[None]],
    ) -> None:
        self.probes = probes = ProbeResults(controller)
        self._controller = controller
        self._state = controller.state
        self._wanted = wanted
        self._last_good = proved
        self._reload = reload
        self._canaries = Canaries(controller, wanted, proved, activity, probes)
        self._splits: dict[str, Split] = {}
        self.calls: dict[str, Callable[[Any], Awaitable[Any]]] = {"Rollout": self._answer, **probes.calls}
        self.newest_trusted = self._canaries.newest_trusted
        self.run = self._canaries.run
        controller.gate = self._canaries.gate
        controller.observers.append(self._plan)
        controller.publishers.append(self._publish)
        for model in self._state.models():
            self._plan(model)

    def describe(self, revision: Revision) -> str:
        """Its part in the traffic, in a word or two. Empty if there is nothing to say."""
        if not (split := self._splits.get(revision.model)):
            return ""
        if split.shadow.revision == revision.id:
            return "shadow"
        share = next((each.share for each in split.shares if each.revision == revision.id), 0)
        return f"{'canary ' * (revision.phase == CANDIDATE)}{share * 100:.3g}%"

    def _plan(self, model: str) -> None:
        before = self._splits.pop(model, None)
        if split := self._split(model, was_split=before is not None):
            self._splits[model] = split
        if split != before:
            self._controller.changed()

    def _split(self, model: str, *, was_split: bool) -> Split | None:
        if not (serving := self._state.serving(model)):
            return None
        weights, canary = self._wanted.of(model).weights, self._canaries.candidate(model)
        split = plan_split(serving, weights, canary, self._canaries.share(canary) if canary else 0)
        # A sequence that began under an earlier split has to be found for as long as its version is there.
        has_sequences = serving[max(serving)].config.HasField("sequence_batching")
        may_have_strays = was_split and has_sequences and len(self._state.of(model)) > 1
        return split if may_have_strays or self._state.candidates(model) or not is_plain(split, serving) else None

    def _publish(self, catalog: Catalog) -> None:
        catalog.splits.extend(self._splits[model] for model in sorted(self._splits))

    async def _answer(self, request: RolloutRequest) -> RolloutStatus:
        model = request.model
        if not self._state.serving(model):
            raise ServingError(Code.NOT_FOUND, f"model '{model}' is not loaded; `trimaran status` lists those that are")
        match request.action:
            case RolloutRequest.ACTION_START:
                await self._start(model)
            case RolloutRequest.ACTION_PROMOTE:
                await self._canaries.end(model, "promoted", _BY_OPERATOR)
            case RolloutRequest.ACTION_ABORT:
                await self._canaries.end(model, "rolled back", _BY_OPERATOR)
            case RolloutRequest.ACTION_WEIGH:
                await self._weigh(model, dict(request.weights))
        return self.status(model)

    async def _start(self, model: str) -> None:
        self._canaries.retried.add(model)
        try:
            await self._reload(model)
        finally:
            self._canaries.retried.discard(model)

    async def _weigh(self, model: str, weights: dict[int, float]) -> None:
        serving = self._state.serving(model)
        if self._state.candidates(model):
            raise invalid(f"a canary of '{model}' is running, and sets the weights; promote or abort it first")
        if unknown := sorted(weights.keys() - serving.keys()):
            raise invalid(
                f"version {unknown[0]} of '{model}' is not served, only {', '.join(map(str, serving))}; "
                "its version_policy in config.pbtxt says which are"
            )
        if weights and not (min(weights.values()) >= 0 and 0 < sum(weights.values()) < inf):
            raise invalid("weights are numbers from 0 upwards, and one must be above 0")
        await self._wanted.update(model, weights=weights or None)
        await self._last_good.keep(model)
        await self._controller.applied(model)

    def status(self, model: str) -> RolloutStatus:
        serving, split = self._state.serving(model), self._splits.get(model, Split())
        shares = {each.revision: each.share for each in (*split.shares, split.shadow) if each.revision}
        status = RolloutStatus(has_operator_weights=bool(self._wanted.of(model).weights))
        for revision in (*serving.values(), *self._state.candidates(model)):
            role = "shadow" if revision.id == split.shadow.revision else "serving"
            share = shares.get(revision.id, 0) if shares else revision.version == max(serving)
            status.versions.add(
                version=revision.version, role="canary" if revision.phase == CANDIDATE else role, share=float(share)
            )
        record, canary = self._canaries.record(model), self._canaries.candidate(model)
        if record and canary:  # also while a verdict is being carried out
            status.state, status.detail = "running", self._canaries.progress(model)
            status.steps = len(canary.settings.canary.steps) if canary.settings.canary else 1
            status.step = min(record.step + 1, status.steps)
        elif record and record.state != "running":
            status.state, status.detail = record.state, f"version {record.version}, because {record.reason}"
        return status
