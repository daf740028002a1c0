"""From a revision's needs to the slots that stay and the places to add. It does no I/O, and changes nothing."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import count
from math import inf
from types import MappingProxyType

from msgspec.structs import replace

from trimaran.cluster.nodes import Node
from trimaran.control.fleet import Fleet, sites_on
from trimaran.control.rooms import Room, no_room
from trimaran.control.state import Group, Needs, Place, Site, Slot

_NO_ROOMS: Mapping[Site, Room] = MappingProxyType({})


class Plan:
    """Raises ServingError if a new instance fits in none of `rooms`. A GPU that is not among them takes anything."""

    def __init__(self, needs: Needs, slots: Sequence[Slot], fleet: Fleet, rooms: Mapping[Site, Room] = _NO_ROOMS):
        self.kept: list[Slot] = []
        self.added: list[Place] = []
        self.gpu_bytes: Counter[Site] = Counter()  # what the added places take of each GPU that gets any
        self._needs, self._slots, self._fleet, self._rooms = needs, slots, fleet, rooms
        self._by_site: Counter[Site] = Counter()
        self._by_node: Counter[str] = Counter()
        for index, share in enumerate(_shares(needs)):
            if share is None:
                self._place_everywhere(index)
            else:
                self._spread(index, share)

    @property
    def is_crowded(self) -> bool:
        return max(self._by_site.values(), default=0) > 1

    def threads(self, place: Place) -> int:
        """A model's instances on a node share its CPUs equally, unless trimaran.yaml gives a number."""
        return self._needs.threads or max(1, self._fleet.nodes[place.node].cpus // max(1, self._by_node[place.node]))

    def even_out(self, newcomers: Sequence[Node]) -> None:
        """Adds instances on nodes that have just joined, where each can take over from one that shares a site."""
        for index, group in enumerate(self._needs.groups if self._needs.total else ()):
            counts = Counter(slot.place.site for slot in self.kept if slot.place.group == index)
            names = self._names(group, [*(slot.place for slot in self._slots), *self.added])
            while counts and counts[crowded := max(counts, key=counts.__getitem__)] > 1:
                sites = (site for node in newcomers for site in sites_on(node, group))
                site = self._best(each for each in sites if self._fleet.suits(each, self._needs.pool, group))
                if site is None or counts[crowded] - self._by_site[site] < 2:
                    break
                counts[crowded] -= 1
                self._add(next(names), index, site)

    def elsewhere(self, place: Place, avoided: Container[Site]) -> Place | None:
        """Another site for a kept instance."""
        sites = self._fleet.sites(self._needs.pool, self._needs.groups[place.group])
        if (site := self._best(each for each in sites if each not in avoided)) is None:
            return None
        self._by_site.update({place.site: -1, site: 1})
        self._by_node[place.node] -= 1
        self._by_node[site.node] += 1
        return replace(place, node=site.node, device_id=site.gpu_id or 0)

    def _place_everywhere(self, index: int) -> None:
        group = self._needs.groups[index]
        present: dict[Site, list[Slot]] = {}
        for slot in self._members(index):
            present.setdefault(slot.place.site, []).append(slot)
        for site in sorted(self._fleet.sites(self._needs.pool, group)):
            slots = present.get(site, [])
            self._keep(slots[: group.count])
            missing = group.count - len(slots)
            for _, name in zip(range(missing), self._names(group, [slot.place for slot in slots]), strict=False):
                if not self._fits(site):
                    raise no_room(missing, self._needs.gpu_bytes, [self._rooms[site]])
                self._add(name, index, site)

    def _spread(self, index: int, share: int) -> None:
        group, pool, members = self._needs.groups[index], self._needs.pool, self._members(index)
        self._keep(_best_spread_first(members)[:share])
        missing = share - len(members)
        for _, name in zip(range(missing), self._names(group, [slot.place for slot in self._slots]), strict=False):
            if site := self._best(self._fleet.sites(pool, group)):
                self._add(name, index, site)
            elif full := [self._rooms[each] for each in self._fleet.sites(pool, group)]:
                raise no_room(missing, self._needs.gpu_bytes, full)
            else:
                return

    def _members(self, index: int) -> list[Slot]:
        group = self._needs.groups[index]
        return [
            slot
            for slot in self._slots
            if (slot.place.group, slot.place.kind, slot.place.name.rpartition("_")[0])
            == (index, group.kind, group.name)
            and self._fleet.suits(slot.place.site, self._needs.pool, group)
        ]

    def _best(self, sites: Iterable[Site]) -> Site | None:
        """The fewest of this revision's instances, then the most free memory, then the fewest of all instances.

        `sites` come node by node, and the search ends with the first node that has room and none of this revision.
        """
        best, best_rank = None, (inf, inf, inf, inf)
        for site in sites:
            if best and best.node != site.node and not self._by_node[best.node]:
                break
            node_instances = self._by_node[site.node]
            others = 0 if site.gpu_id is None else self._fleet.instances[site]
            rank = (self._by_site[site], node_instances, -self._left_bytes(site), others)
            if rank < best_rank and self._fits(site):
                best, best_rank = site, rank
        return best

    def _left_bytes(self, site: Site) -> float:
        return self._rooms[site].available_bytes - self.gpu_bytes[site] if site in self._rooms else inf

    def _fits(self, site: Site) -> bool:
        return self._needs.gpu_bytes <= self._left_bytes(site)

    def _keep(self, slots: Sequence[Slot]) -> None:
        self.kept += slots
        self._by_site.update(slot.place.site for slot in slots)
        self._by_node.update(slot.place.node for slot in slots)

    def _add(self, name: str, index: int, site: Site) -> None:
        self.added.append(Place(name, index, self._needs.groups[index].kind, site.gpu_id or 0, site.node))
        self._by_site[site] += 1
        self._by_node[site.node] += 1
        if site.gpu_id is not None:
            self.gpu_bytes[site] += self._needs.gpu_bytes

    @staticmethod
    def _names(group: Group, taken: Iterable[Place]) -> Iterator[str]:
        used = {place.name for place in taken}
        return (name for number in count() if (name := f"{group.name}_{number}") not in used)


def shortage(needs: Needs, fleet: Fleet) -> str:
    """The kind of node that the needs cannot do without, if there is none."""
    for group, share in zip(needs.groups, _shares(needs), strict=True):
        if share != 0 and not any(fleet.sites(needs.pool, group)):
            gpus = f" with GPU {' or '.join(map(str, group.gpu_ids))}" if group.gpu_ids else " with a GPU"
            return "a node" + (f" of pool '{needs.pool}'" if needs.pool else "") + (gpus if group.kind == "GPU" else "")
    return ""


def _shares(needs: Needs) -> Sequence[int | None]:
    """Groups share a total in proportion to their counts."""
    if needs.total is None or not needs.groups:
        return [None] * len(needs.groups)
    counts = [group.count for group in needs.groups]
    rounds, rest = divmod(needs.total, sum(counts))
    shares = [rounds * each for each in counts]
    for _ in range(rest):
        shares[min(range(len(shares)), key=lambda index: shares[index] / counts[index])] += 1
    return shares


def _best_spread_first(slots: Sequence[Slot]) -> list[Slot]:
    """Any first few of them are as well spread as can be. Those that fail to load come last."""
    ranks: dict[Slot, tuple[bool, int, int]] = {}
    by_site: Counter[Site] = Counter()
    by_node: Counter[tuple[str, int]] = Counter()
    for slot in sorted(slots, key=lambda each: bool(each.problem)):
        layer = by_site[slot.place.site]
        ranks[slot] = bool(slot.problem), layer, by_node[slot.place.node, layer]
        by_site[slot.place.site] += 1
        by_node[slot.place.node, layer] += 1
    return sorted(slots, key=ranks.__getitem__)
