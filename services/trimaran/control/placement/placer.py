"""Keeps each revision's slots in step with its needs as nodes come and go. It does no I/O."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from trimaran.cluster.nodes import Node
from trimaran.control.placement.fleet import Fleet
from trimaran.control.placement.plan import PlacementPlan, shortage
from trimaran.control.state import DRAINING, Instance, Needs, NodeDevice, Revision, State

logger = logging.getLogger(__name__)


class Placer:
    """Every decision follows from the state and the nodes, so a restarted control finishes a move that was half made.

    A call changes needs in two steps: `propose`, and once the new instances are ready `confirm`, or else `withdraw`.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.fleet = Fleet()
        self._counted: dict[str, Counter[NodeDevice]] = {}  # by model: what `fleet` has been told
        self._models_by_node: defaultdict[str, set[str]] = defaultdict(set)  # models by node
        self._wanting_nodes: set[str] = set()  # the models that a new node could get an instance of
        self._new_nodes: list[Node] = []
        for model in state.models():
            self._count(model)

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self.fleet.nodes

    def nodes_changed(self, nodes: Mapping[str, Node]) -> None:
        joined, leaving = self.fleet.update(nodes)
        self._new_nodes += joined
        if joined:
            self._state.touched |= self._wanting_nodes
        for node in leaving:
            self._state.touched.update(self._models_by_node.get(node.id, ()))

    def propose(self, revision: Revision, needs: Needs, plan: PlacementPlan) -> None:
        revision.next_needs = needs
        self._add(revision, plan)
        self._count(revision.model)
        self._state.touched.add(revision.model)

    def confirm(self, revision: Revision) -> None:
        revision.needs, revision.next_needs = revision.next_needs or revision.needs, None
        for instance in revision.all_instances:
            instance.is_proposed = False
        self._state.touched.add(revision.model)

    def withdraw(self, revision: Revision) -> None:
        revision.next_needs = None
        for instance in revision.all_instances:
            instance.retiring |= instance.is_proposed and not instance.has_been_ready
        self.confirm(revision)

    def step(self) -> None:
        """Looks at the models that were touched."""
        for model in sorted(self._state.touched):
            self._wanting_nodes.discard(model)
            for revision in self._state.of(model):
                if revision.phase != DRAINING:
                    self._arrange(revision)
            self._count(model)
        self._new_nodes = []

    def _arrange(self, revision: Revision) -> None:
        for instance in revision.instances:
            if instance.spec.node not in self.nodes:
                instance.retiring = True
                if instance.worker_id:
                    revision.note_death(instance.worker_id, "was lost with its node")
        needs, instances = revision.next_needs or revision.needs, revision.instances
        plan = PlacementPlan(needs, instances, self.fleet)
        if self._new_nodes:
            plan.even_out(self._new_nodes)
        for instance in plan.kept:
            if instance.spec.device in instance.failed_devices:
                if needs.total and (spec := plan.elsewhere(instance.spec, instance.failed_devices)):
                    instance.spec, instance.threads = spec, plan.threads(spec)
                else:
                    instance.failed_devices.clear()
        self._add(revision, plan)

        if (lacking := shortage(needs, self.fleet)) and lacking != revision.shortage:
            logger.warning(
                "'%s' version %d waits for %s",
                revision.model,
                revision.version,
                lacking,
                extra={"model": revision.model},
            )
        revision.shortage = lacking
        if not lacking:
            unready = len(plan.added) + sum(not instance.is_ready for instance in plan.kept)
            self._retire(revision, set(instances).difference(plan.kept), unready)
        if lacking or plan.is_crowded or (needs.groups and needs.total is None):
            self._wanting_nodes.add(revision.model)

    def _add(self, revision: Revision, plan: PlacementPlan) -> None:
        is_proposed = revision.next_needs is not None
        revision.all_instances += [Instance(spec, plan.threads(spec), is_proposed=is_proposed) for spec in plan.added]

    def _retire(self, revision: Revision, surplus: set[Instance], unready: int) -> None:
        """For each wanted instance that is not ready, one that is not wanted stands in."""
        for instance in revision.all_instances:
            if instance not in surplus:
                continue
            if unready and instance.ready_since_s is not None:
                unready -= 1
            elif revision.next_needs is None or instance.is_proposed or self.nodes[instance.spec.node].is_draining:
                instance.retiring = True

    def _count(self, model: str) -> None:
        before = self._counted.pop(model, Counter())
        now = Counter(_devices(self._state.of(model)))
        if now:
            self._counted[model] = now
        if now == before:
            return
        for device in before.keys() | now.keys():
            if change := now[device] - before[device]:
                self.fleet.count(device, change)
        nodes_before, nodes_now = ({device.node for device in devices} for devices in (before, now))
        for node_id in nodes_now - nodes_before:
            self._models_by_node[node_id].add(model)
        for node_id in nodes_before - nodes_now:
            self._models_by_node[node_id].remove(model)
            if not self._models_by_node[node_id]:
                del self._models_by_node[node_id]


def _devices(revisions: Iterable[Revision]) -> Iterable[NodeDevice]:
    return (
        instance.spec.device for revision in revisions if revision.phase != DRAINING for instance in revision.instances
    )
