"""The layers of the deep health report that a scheduler can see: backend and inference."""

import asyncio
from collections.abc import Iterable

from trimaran.model.health import Finding
from trimaran.scheduler.pool.pool import Pool
from trimaran.scheduler.revision import ServedRevision


async def findings(revisions: Iterable[ServedRevision]) -> list[Finding]:
    chosen = list(revisions)
    return [*await asyncio.gather(*map(_backend, chosen)), *map(_inference, chosen)]


def _is_asleep(served: ServedRevision) -> bool:
    revision = served.revision
    return isinstance(served, Pool) and not (served.instances or revision.instances or revision.unready_reason)


async def _backend(served: ServedRevision) -> Finding:
    revision = served.revision
    if not isinstance(served, Pool):
        if served.probe_problem:
            return Finding(revision.id, "backend", "unknown", "an ensemble has none; see its steps")
        if await served.is_ready():
            return Finding(revision.id, "backend", "ok", "its steps are ready")
        return Finding(revision.id, "backend", "failing", "one of its steps is not ready")
    if _is_asleep(served):
        return Finding(revision.id, "backend", "ok", "scaled to zero")
    answers = await asyncio.gather(*(instance.worker.is_ready() for instance in list(served.instances.values())))
    wanted = max(len(answers), sum(not spec.retiring for spec in revision.instances))
    detail = f"{sum(answers)} of {wanted} {revision.config.backend} instances are ready"
    if not any(answers):
        return Finding(revision.id, "backend", "failing", detail)
    return Finding(revision.id, "backend", "ok" if sum(answers) == wanted else "degraded", detail)


def _inference(served: ServedRevision) -> Finding:
    revision_id, problem = served.revision.id, served.probe_problem
    if _is_asleep(served):
        return Finding(revision_id, "inference", "unknown", "it is not probed while it is scaled to zero")
    if problem is None:
        return Finding(revision_id, "inference", "unknown", "no probe has run; trimaran.yaml can give one")
    if problem:
        return Finding(revision_id, "inference", "failing", f"its probe fails: {problem}")
    return Finding(revision_id, "inference", "ok", "its probe passes")
