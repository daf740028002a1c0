"""Takes each canary through its steps, and promotes it or rolls it back."""

import asyncio
import logging
from time import monotonic
from typing import Literal, NoReturn

from msgspec.structs import replace

from trimaran.control.activity import RecentActivity
from trimaran.control.controller import Controller
from trimaran.control.splits import leading_version, mismatch
from trimaran.control.state import Revision
from trimaran.control.storage.last_good import LastGoodStore
from trimaran.control.storage.wanted import WantedCanary, WantedState
from trimaran.control.traffic.canary import CanaryStep, Verdict
from trimaran.control.traffic.probes import ProbeResults
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

_TICK_S = 0.25


class Canaries:
    """A decision is saved first, then the traffic moves, and only then does a revision drain.

    A restarted control finds the candidates in `State` and the decisions in `WantedState`, and repeats the last step.
    """

    def __init__(
        self,
        controller: Controller,
        wanted: WantedState,
        proved: LastGoodStore,
        activity: RecentActivity,
        probes: ProbeResults,
    ) -> None:
        self.retried: set[str] = set()  # models whose rolled-back files may be tried again
        self._controller = controller
        self._state = controller.state
        self._wanted = wanted
        self._last_good = proved
        self._activity = activity
        self._probes = probes
        self._unsaved: dict[str, WantedCanary] = {}  # a full disk must not keep a bad canary running
        self._steps: dict[str, tuple[tuple[int, int], CanaryStep]] = {}  # each with its candidate's id and its number
        self._progress: dict[str, str] = {}
        self._turns: dict[str, asyncio.Task[None]] = {}
        self._active = {model for model in self._state.models() if self._state.candidates(model)}
        self._is_needed = asyncio.Event()
        self._failed_wakings: dict[int, str] = {}  # by candidate
        controller.observers.append(self._note_failed_waking)

    def record(self, model: str) -> WantedCanary | None:
        return self._unsaved.get(model) or self._wanted.of(model).canary

    def newest_trusted(self, model: str) -> int | None:
        """The version to start on, by the last canary alone. Those before a canary may have been rolled back too."""
        if (record := self.record(model)) is None:
            return None
        if record.state == "promoted":
            return record.version
        if record.stable_version is not None and record.stable_version < record.version:
            return record.stable_version
        return record.version - 1 if record.state == "rolled back" else None  # the files that served are gone

    def candidate(self, model: str) -> Revision | None:
        """The one that is on trial. Others that its load brought wait for the same verdict."""
        record = self.record(model)
        return next((each for each in self._state.candidates(model) if record and each.digest == record.digest), None)

    def share(self, candidate: Revision) -> float:
        record, rules = self.record(candidate.model), candidate.settings.canary
        if record and record.state == "running" and rules:
            return rules.steps[min(record.step, len(rules.steps) - 1)] / 100
        return float(record is not None and record.state != "rolled back")

    def progress(self, model: str) -> str:
        return self._progress.get(model, "it has just begun")

    async def gate(self, new: list[Revision], replaced: list[Revision]) -> bool:
        """Whether revisions that are loaded and warm must prove themselves as a canary. Raises ServingError."""
        await self._probes.require_passed(new)
        if not new:
            return False
        model, settings = new[0].model, new[0].settings
        by_version = {revision.version: revision for revision in new}
        candidate, stable = by_version[leading_version(by_version, settings.traffic)], self._stable(model)
        record = self.record(model)
        is_known_bad = record and record.state == "rolled back" and record.digest == candidate.digest
        if not settings.canary:
            newest = self.newest_trusted(model)
            is_newer = record and newest is not None and max(by_version) > max(newest, record.stable_version or 0)
            if is_known_bad or is_newer:  # the operator has overruled the canary
                await self._wanted.update(model, canary=None)
                self._unsaved.pop(model, None)
            return False
        if stable is None:
            if record and is_known_bad:
                raise invalid(
                    f"these files of version {record.version} were rolled back, because {record.reason}, and no "
                    "earlier ones are left; put those back, or remove `canary` from trimaran.yaml to serve these"
                )
            return False
        is_shadow = settings.traffic.shadow and settings.traffic.shadow.version == candidate.version
        is_outranked = stable.version > candidate.version and stable not in replaced
        if is_shadow or is_outranked or stable.digest == candidate.digest:
            return False
        if record and is_known_bad and model not in self.retried:
            raise ServingError(
                Code.CANCELLED,
                f"these files of version {record.version} were rolled back, because {record.reason}; "
                f"change or remove them, or try them again with `trimaran rollout {model} start`",
            )
        if problem := mismatch(stable, candidate):
            raise invalid(
                f"version {candidate.version} cannot be a canary beside version {stable.version}, since {problem}; "
                "remove `canary` from trimaran.yaml to switch at once"
            )
        latest = max(self._state.serving(model))
        await self._decide(
            model,
            WantedCanary(version=candidate.version, stable_version=latest, digest=candidate.digest, state="running"),
        )
        self._progress.pop(model, None)
        self._active.add(model)
        self._is_needed.set()
        logger.info("'%s' version %d begins as a canary", model, candidate.version, extra={"model": model})
        return True

    async def end(self, model: str, outcome: Literal["promoted", "rolled back"], reason: str) -> None:
        """Returns once it has been carried out. Raises ServingError if no canary runs."""
        record = self.record(model)
        if not (record and record.state == "running" and self.candidate(model)):
            raise invalid(f"'{model}' has no canary running; `trimaran rollout {model}` shows what became of the last")
        await self._decide(model, replace(record, state=outcome, reason=reason))
        await self._last_good.keep(model)
        level = logging.INFO if outcome == "promoted" else logging.ERROR
        logger.log(
            level,
            "the canary of '%s', version %d, is %s, because %s",
            model,
            record.version,
            outcome,
            reason,
            extra={"model": model},
        )
        await self._carry_out(model)

    async def run(self) -> NoReturn:
        while True:
            if not self._active:
                self._is_needed.clear()
                await self._is_needed.wait()
            await asyncio.sleep(_TICK_S)
            self._turns = {model: turn for model, turn in self._turns.items() if not turn.done()}
            for model in self._active - self._turns.keys():
                self._turns[model] = spawn(self._take_turn(model))

    async def _take_turn(self, model: str) -> None:
        record, candidate, stable = self.record(model), self.candidate(model), self._stable(model)
        if not (record and record.state == "running" and candidate and stable):
            if model not in self._controller.loading:
                await self._carry_out(model)
            return
        action, self._progress[model] = verdict = self._judge(record, candidate, stable)
        steps = candidate.settings.canary.steps if candidate.settings.canary else ()
        if action == "roll back":
            error = self._activity.last_error(candidate.id).partition("\n")[0][:300]
            await self.end(model, "rolled back", verdict.reason + (f"; its last error was: {error}" if error else ""))
        elif action == "advance" and record.step + 1 >= len(steps):
            await self.end(model, "promoted", f"it passed every step; in the last, {verdict.reason}")
        elif action == "advance":
            await self._decide(model, replace(record, step=record.step + 1))
            logger.info(
                "the canary of '%s' now takes %g%% of the traffic",
                model,
                steps[record.step + 1],
                extra={"model": model},
            )

    def _judge(self, record: WantedCanary, candidate: Revision, stable: Revision) -> Verdict:
        if not (rules := candidate.settings.canary):
            return Verdict("advance", "`canary` was removed from trimaran.yaml")
        if problem := self._probes.problem(candidate):
            return Verdict("roll back", f"its probe fails: {problem}")
        if problem := self._failed_wakings.pop(candidate.id, ""):
            return Verdict("roll back", f"it cannot start again: {problem}")
        if candidate.is_crash_looping:
            return Verdict("roll back", f"its instances keep dying: {candidate.last_death}")
        now_s, key = monotonic(), (candidate.id, record.step)
        totals = self._activity.total(candidate.id), self._activity.total(stable.id)
        known_key, step = self._steps.get(candidate.model, (None, None))
        if step is None or known_key != key:
            step = CanaryStep(now_s, *totals)
            self._steps[candidate.model] = key, step
        is_awake = any(instance.has_been_ready for instance in candidate.instances)  # a cold start is no stall
        open_requests = self._activity.stats([candidate.id], 1).open_requests if is_awake else 0
        return step.judge(rules, now_s, *totals, open_requests)

    def _note_failed_waking(self, model: str) -> None:
        """A model's revisions wake together or not at all, so such a canary would keep the old version down too."""
        candidate = self.candidate(model)
        if candidate and not any(instance.has_been_ready for instance in candidate.instances):
            for instance in candidate.instances:
                if instance.problem and instance.is_proposed:
                    self._failed_wakings[candidate.id] = instance.problem.partition("\n")[0]

    def _stable(self, model: str) -> Revision | None:
        serving = self._state.serving(model)
        return serving[leading_version(serving, serving[max(serving)].settings.traffic)] if serving else None

    async def _decide(self, model: str, record: WantedCanary) -> None:
        self._unsaved[model] = record
        # An operator's weights would leave the winner out.
        changes = {"weights": None, "stable": None} if record.state == "promoted" else {}
        try:
            await self._wanted.update(model, canary=record, **changes)
        except ServingError as error:
            logger.error(
                "a restart would forget how far the canary of '%s' is: %s", model, error.message, extra={"model": model}
            )
        else:
            if self._unsaved.get(model) is record:
                del self._unsaved[model]
        self._controller.changed(model)

    async def _carry_out(self, model: str) -> None:
        """A load that is under way goes first, since it may bring another canary."""
        controller = self._controller
        await controller.applied(model)
        await controller.until(lambda: model not in controller.loading)
        record, candidate = self.record(model), self.candidate(model)
        if record and candidate and record.state == "running":
            return
        self._active.discard(model)
        self._steps.pop(model, None)
        if record and candidate and record.state == "promoted":
            controller.promote(model)
        elif self._state.candidates(model):
            controller.reject(model)
        await controller.applied(model)
        await self._last_good.keep(model)
