"""What only control knows, as metrics: readiness, instances, restarts and rollouts."""

from collections import Counter, defaultdict

from trimaran.control.catalog import build_index
from trimaran.control.controller import Controller
from trimaran.control.revision import DRAINING, Instance, Revision
from trimaran.control.traffic.probes import ProbeResults
from trimaran.control.traffic.rollouts import Rollouts
from trimaran.telemetry.process import ProcessMeter
from trimaran.telemetry.prometheus import Family, Labels, Page

CONTROL_FAMILIES = (
    READY := Family("trimaran_model_ready", "gauge", "1 while a model that should be served has a ready version"),
    LOAD_FAILED := Family("trimaran_model_load_failed", "gauge", "1 if the model's last load failed"),
    INSTANCES := Family("trimaran_instances", "gauge", "Instances by pool and state"),
    RESTARTS := Family("trimaran_instance_restarts_total", "counter", "Instances that died and were replaced"),
    CRASH_LOOPING := Family("trimaran_model_crash_looping", "gauge", "1 while an instance of the model keeps dying"),
    TRAFFIC_SHARE := Family("trimaran_traffic_share", "gauge", "A version's share of the requests that name none"),
    CANARY := Family("trimaran_canary_state", "gauge", "1 for the state of the model's last canary"),
)

_INSTANCE_STATES = ("starting", "ready", "waiting", "retiring")
_CANARY_STATES = ("running", "promoted", "rolled back")


class ControlMetrics:
    def __init__(self, controller: Controller, rollouts: Rollouts, probes: ProbeResults) -> None:
        self._placer = controller.placer
        self._state = controller.state
        self._probes = probes
        self._rollouts = rollouts
        self._process = ProcessMeter("control", 0)
        # By model and version, then by revision. Past revisions stay, so that the sum never falls.
        self._restarts: dict[tuple[str, int], dict[int, int]] = {}

    def render(self) -> str:
        page = Page()
        self._add_readiness(page)
        by_version: defaultdict[tuple[str, int], list[Revision]] = defaultdict(list)
        for revision in self._state.revisions.values():
            by_version[revision.model, revision.version].append(revision)
        self._restarts = {key: self._restarts.get(key, {}) for key in by_version}
        for revisions in by_version.values():
            self._add_instances(page, revisions)
        for model in filter(self._state.serving, self._state.models()):
            self._add_rollout(page, model)
        return page.text() + self._process.render()

    def _add_readiness(self, page: Page) -> None:
        state = self._state
        ready = {(entry.name, entry.version) for entry in build_index(state, ()) if entry.state == "READY"}
        staying = {revision.model for revision in state.revisions.values() if revision.phase != DRAINING}
        for model in sorted({*staying, *state.waiting, *state.missing, *state.failures}):
            labels = Labels([("model", model)])
            passing = [each for each in state.live(model) if not self._probes.problem(each)]
            page.add(READY, labels, int(any((model, str(each.version)) in ready for each in passing)))
            page.add(LOAD_FAILED, labels, int(model in state.failures))

    def _add_instances(self, page: Page, revisions: list[Revision]) -> None:
        """The revisions are those of one version."""
        model, version = revisions[0].model, revisions[0].version
        labels = Labels([("model", model), ("version", str(version))])
        restarts = self._restarts[model, version]
        restarts.update((each.id, each.restarts) for each in revisions if each.restarts)
        page.add(RESTARTS, labels, sum(restarts.values()))
        page.add(CRASH_LOOPING, labels, int(any(each.is_crash_looping for each in revisions)))
        by_pool: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for revision in revisions:
            for instance in revision.all_instances:
                node = self._placer.nodes.get(instance.spec.node)  # None until it reports to a restarted control
                by_pool[node.pool if node else ""][_state_of(revision, instance)] += 1
        for pool, counts in by_pool.items():
            for state in _INSTANCE_STATES:
                page.add(INSTANCES, labels.plus("pool", pool).plus("state", state), counts[state])

    def _add_rollout(self, page: Page, model: str) -> None:
        status, labels = self._rollouts.status(model), Labels([("model", model)])
        for each in status.versions:
            page.add(TRAFFIC_SHARE, labels.plus("version", str(each.version)).plus("role", each.role), each.share)
        for state in _CANARY_STATES if status.state else ():
            page.add(CANARY, labels.plus("state", state.replace(" ", "_")), int(state == status.state))


def _state_of(revision: Revision, instance: Instance) -> str:
    if revision.is_stopping(instance):
        return "retiring"
    if not instance.worker_id:
        return "waiting"
    return "ready" if instance.is_ready else "starting"
