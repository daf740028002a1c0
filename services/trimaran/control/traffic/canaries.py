"""Takes each canary through its steps, and promotes it or rolls it back."""

import asyncio
import logging
from time import monotonic
from typing import Literal, NoReturn

from msgspec.structs import replace

from trimaran.control.activity import RecentActivity
from trimaran.control.controller import Controller
from trimaran.control.revision import Revision
from trimaran.control.splits import canary_of, leading_version, mismatch
from trimaran.control.storage.last_good import LastGoodStore
from trimaran.control.storage.wanted import WantedCanary
from trimaran.control.traffic.canary import CanaryStep, Verdict
from trimaran.control.traffic.probes import ProbeResults
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

_TICK_S = 0.25


class Canaries:
    """A decision is saved first, then the traffic moves, and only then does a revision drain.

    A restarted control finds the candidates in `State` and the decisions in `WantedState`, and restarts the step.
    """

    def __init__(
        self, controller: Controller, last_good: LastGoodStore, activity: RecentActivity, probes: ProbeResults
    ) -> None:
        self.retried: set[str] = set()  # models whose rolled-back files may be tried again
        self._controller = controller
        self._state = controller.state
        self._wanted = controller.wanted
        self._last_good = last_good
        self._activity = activity
        self._probes = probes
        self._steps: dict[str, tuple[tuple[int, int], CanaryStep]] = {}  # each with its candidate's id and its number
        self._progress: dict[str, str] = {}
        self._checks: dict[str, asyncio.Task[None]] = {}
        self._active = {model for model in self._state.models() if self._state.candidates(model)}
        self._is_needed = asyncio.Event()

    def current(self, model: str) -> tuple[WantedCanary | None, Revision | None]:
        """The record of the model's last canary, and its revision if that is still a candidate."""
        record = self._wanted.canary(model)
        return record, canary_of(self._state, record, model)

    def progress(self, model: str) -> str:
        return self._progress.get(model, "it has just begun")

    async def admit(self, new: list[Revision], replaced: list[Revision]) -> bool:
        """Whether revisions that have loaded must first be a canary. Raises ServingError to refuse them."""
        await self._probes.require_passed(new)
        if not new:
            return False
        model, settings = new[0].model, new[0].settings
        by_version = {revision.version: revision for revision in new}
        candidate, stable = by_version[leading_version(by_version, settings.traffic)], self._stable(model)
        record = self._wanted.canary(model)
        digests = (candidate.digest, candidate.legacy_digest)
        is_known_bad = record and record.state == "rolled back" and record.digest in digests
        if not settings.canary:
            newest = record.newest_trusted if record else None
            is_newer = record and newest is not None and max(by_version) > max(newest, record.stable_version or 0)
            if is_known_bad or is_newer:  # the operator has overruled the canary
                await self._wanted.clear_canary(model)
            return False
        if stable is None:
            if record and is_known_bad:
                raise invalid(
                    f"these files of version {record.version} were rolled back, because {record.reason}, and no "
                    "earlier ones are left; put those back, or remove `canary` from trimaran.yaml to serve these"
                )
            return False
        is_shadow = settings.traffic.shadow and settings.traffic.shadow.version == candidate.version
        is_older = stable.version > candidate.version and stable not in replaced
        if is_shadow or is_older or stable.digest == candidate.digest:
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
        begun = WantedCanary(version=candidate.version, stable_version=latest, digest=candidate.digest, state="running")
        await self._decide(model, begun)
        self._progress.pop(model, None)
        self._active.add(model)
        self._is_needed.set()
        logger.info("'%s' version %d begins as a canary", model, candidate.version, extra={"model": model})
        return True

    async def end(self, model: str, outcome: Literal["promoted", "rolled back"], reason: str) -> None:
        """Returns once it has been carried out. Raises ServingError if no canary runs."""
        record, candidate = self.current(model)
        if not (record and record.state == "running" and candidate):
            raise invalid(f"'{model}' has no canary running; `trimaran rollout {model}` shows what became of the last")
        await self._decide(model, replace(record, state=outcome, reason=reason))
        await self._last_good.save(model)
        log, extra = logger.info if outcome == "promoted" else logger.error, {"model": model}
        log("the canary of '%s', version %d, is %s, because %s", model, record.version, outcome, reason, extra=extra)
        await self._carry_out(model)

    async def run(self) -> NoReturn:
        while True:
            if not self._active:
                self._is_needed.clear()
                await self._is_needed.wait()
            await asyncio.sleep(_TICK_S)
            self._checks = {model: task for model, task in self._checks.items() if not task.done()}
            for model in self._active - self._checks.keys():
                self._checks[model] = spawn(self._check(model))

    async def _check(self, model: str) -> None:
        (record, candidate), stable = self.current(model), self._stable(model)
        if not (record and record.state == "running" and candidate and stable):
            if model not in self._state.loading:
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
            percent = steps[record.step + 1]
            logger.info("the canary of '%s' now takes %g%% of the traffic", model, percent, extra={"model": model})

    def _judge(self, record: WantedCanary, candidate: Revision, stable: Revision) -> Verdict:
        if not (rules := candidate.settings.canary):
            return Verdict("advance", "`canary` was removed from trimaran.yaml")
        if problem := self._probes.problem(candidate):
            return Verdict("roll back", f"its probe fails: {problem}")
        if candidate.wake_failure:  # a model's revisions wake together, so it would keep the old version down too
            return Verdict("roll back", f"it cannot start again: {candidate.wake_failure}")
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

    def _stable(self, model: str) -> Revision | None:
        serving = self._state.serving(model)
        return serving[leading_version(serving, serving[max(serving)].settings.traffic)] if serving else None

    async def _decide(self, model: str, record: WantedCanary) -> None:
        await self._wanted.set_canary(model, record)
        self._state.requeue(model)  # its split depends on the record

    async def _carry_out(self, model: str) -> None:
        """Promotes or drains the candidates. It waits for a load in progress, which may bring another canary."""
        self._state.requeue(model)  # the verdict may still be on its way to the disk, and so not in the split
        await self._controller.applied()
        await self._controller.until(lambda: model not in self._state.loading)
        record, candidate = self.current(model)
        if record and candidate and record.state == "running":
            return
        self._active.discard(model)
        self._steps.pop(model, None)
        if record and candidate and record.state == "promoted":
            self._state.promote(model)
        else:
            self._state.drain(*self._state.candidates(model))
        await self._controller.applied()
        await self._last_good.save(model)
