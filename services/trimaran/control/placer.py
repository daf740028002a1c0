"""Keeps each revision's slots in step with its needs as nodes come and go. It does no I/O."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from trimaran.cluster.nodes import Node
from trimaran.control.fleet import Fleet
from trimaran.control.placement import Plan, shortage
from trimaran.control.state import DRAINING, Needs, Revision, Site, Slot, State

logger = logging.getLogger(__name__)


class Placer:
    """Every decision follows from the state and the nodes, so a restarted control finishes a move that was half made.

    A call changes needs in two steps: `propose`, and once the new instances are ready `confirm`, or else `withdraw`.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.fleet = Fleet()
        self._counted: dict[str, Counter[Site]] = {}  # by model: what `fleet` has been told
        self._tenants: defaultdict[str, set[str]] = defaultdict(set)  # models by node
        self._expectant: set[str] = set()  # the models that a new node could get an instance of
        self._newcomers: list[Node] = []
        for model in state.models():
            self._count(model)

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self.fleet.nodes

    def nodes_changed(self, nodes: Mapping[str, Node]) -> None:
        joined, leaving = self.fleet.update(nodes)
        self._newcomers += joined
        if joined:
            self._state.touched |= self._expectant
        for node in leaving:
            self._state.touched.update(self._tenants.get(node.id, ()))

    def propose(self, revision: Revision, needs: Needs, plan: Plan) -> None:
        revision.next_needs = needs
        self._add(revision, plan)
        self._count(revision.model)
        self._state.touched.add(revision.model)

    def confirm(self, revision: Revision) -> None:
        revision.needs, revision.next_needs = revision.next_needs or revision.needs, None
        for slot in revision.slots:
            slot.is_tentative = False
        self._state.touched.add(revision.model)

    def withdraw(self, revision: Revision) -> None:
        revision.next_needs = None
        for slot in revision.slots:
            slot.retiring |= slot.is_tentative and not slot.is_proven
        self.confirm(revision)

    def step(self) -> None:
        """Looks at the models that were touched."""
        for model in sorted(self._state.touched):
            self._expectant.discard(model)
            for revision in self._state.of(model):
                if revision.phase != DRAINING:
                    self._arrange(revision)
            self._count(model)
        self._newcomers = []

    def _arrange(self, revision: Revision) -> None:
        for slot in revision.instances:
            if slot.place.node not in self.nodes:
                slot.retiring = True
                if slot.worker_id:
                    revision.note_death(slot.worker_id, "was lost with its node")
        needs, slots = revision.next_needs or revision.needs, revision.instances
        plan = Plan(needs, slots, self.fleet)
        if self._newcomers:
            plan.even_out(self._newcomers)
        for slot in plan.kept:
            if slot.place.site in slot.failed_sites:
                if needs.total and (place := plan.elsewhere(slot.place, slot.failed_sites)):
                    slot.place, slot.threads = place, plan.threads(place)
                else:
                    slot.failed_sites.clear()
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
            unready = len(plan.added) + sum(not slot.is_ready for slot in plan.kept)
            self._retire(revision, set(slots).difference(plan.kept), unready)
        if lacking or plan.is_crowded or (needs.groups and needs.total is None):
            self._expectant.add(revision.model)

    def _add(self, revision: Revision, plan: Plan) -> None:
        is_tentative = revision.next_needs is not None
        revision.slots += [Slot(place, plan.threads(place), is_tentative=is_tentative) for place in plan.added]

    def _retire(self, revision: Revision, surplus: set[Slot], unready: int) -> None:
        """For each wanted instance that is not ready, one that is not wanted stands in."""
        for slot in revision.slots:
            if slot not in surplus:
                continue
            if unready and slot.ready_since_s is not None:
                unready -= 1
            elif revision.next_needs is None or slot.is_tentative or self.nodes[slot.place.node].is_draining:
                slot.retiring = True

    def _count(self, model: str) -> None:
        before = self._counted.pop(model, Counter())
        now = Counter(_sites(self._state.of(model)))
        if now:
            self._counted[model] = now
        if now == before:
            return
        for site in before.keys() | now.keys():
            if change := now[site] - before[site]:
                self.fleet.count(site, change)
        nodes_before, nodes_now = ({site.node for site in sites} for sites in (before, now))
        for node_id in nodes_now - nodes_before:
            self._tenants[node_id].add(model)
        for node_id in nodes_before - nodes_now:
            self._tenants[node_id].remove(model)
            if not self._tenants[node_id]:
                del self._tenants[node_id]


def _sites(revisions: Iterable[Revision]) -> Iterable[Site]:
    return (slot.place.site for revision in revisions if revision.phase != DRAINING for slot in revision.instances)
