"""Decides how many instances one model needs. It does no I/O: it is given what the model did, and the time."""

from collections import deque
from math import ceil

from trimaran.control.activity import ActivityStats
from trimaran.model.settings import ScalingSettings

# Decisions look back this far, though never beyond the last change.
LOOK_BACK_S = 5.0
# No decision is made on less than this.
MIN_OBSERVED_S = 2.0
# Instances go only if the rest would stay this far below the load that adds one.
_HEADROOM = 0.8
# If instances are less busy than this, a queue is due to a batching delay or a rate limit, and more would not help.
_MIN_BUSY = 0.5


class Autoscaler:
    """The count rises at once, at most to double. It falls to the peak need of the last `scale_down_after_s`.

    A model's *load* is the number of instances that its work keeps busy.
    """

    def __init__(self, settings: ScalingSettings, now_s: float) -> None:
        self.settings = settings
        self._instances = 0
        self._changed_s = now_s
        self._recommendations: deque[tuple[float, int]] = deque()  # (time, count), with the counts falling
        self._too_few_at: dict[int, float] = {}  # by count, the load under which its queue was too long

    def span_s(self, now_s: float) -> float:
        """How far back the statistics for `decide` should reach."""
        return min(LOOK_BACK_S, now_s - self._changed_s)

    def decide(self, instances: int, stats: ActivityStats, idle_s: float, now_s: float) -> int:
        """Call it about once a second. A model with no instance is woken by a request, not from here."""
        settings = self.settings
        if instances != self._instances:
            self._instances, self._changed_s = instances, now_s
            self._recommend(instances, now_s)
        if not instances:
            return 0
        allowed = min(max(instances, settings.min_instances), settings.max_instances)
        if allowed != instances:
            return allowed
        if not settings.min_instances and idle_s >= settings.scale_down_after_s:
            return 0
        if now_s - self._changed_s < MIN_OBSERVED_S:
            return instances

        load = min(stats.busy_s / stats.duration_s, instances)
        if (more := self._grown(stats, load)) > instances:
            self._recommend(instances, now_s)
            return min(more, 2 * instances, settings.max_instances)
        self._recommend(self._enough_for(load, stats.open_requests), now_s)
        return self._recommendations[0][1]

    def _grown(self, stats: ActivityStats, load: float) -> int:
        settings, instances = self.settings, self._instances
        wanted = max(ceil(load / settings.target_busy), self._for_open_requests(stats.open_requests))
        is_short_of_slots = stats.open_sequences and stats.queued
        if load >= _MIN_BUSY * settings.target_busy * instances or is_short_of_slots:
            excess = _wait_s(stats) * 1000 / settings.target_queue_ms
            if excess > 1:
                self._too_few_at[instances] = load
                wanted = max(wanted, ceil(instances * min(excess, 2)))
        return wanted

    def _for_open_requests(self, open_requests: float) -> int:
        """A model that overlaps its requests takes each at once, so it has no queue and never looks busy."""
        target = self.settings.target_open_requests
        return ceil(open_requests / target) if target else 0

    def _enough_for(self, load: float, open_requests: int) -> int:
        """Going back to a count whose queue was too long under much the same load would only start a cycle."""
        too_few = (count for count, at in self._too_few_at.items() if load > _HEADROOM * at)
        needed = max(ceil(load / (_HEADROOM * self.settings.target_busy)), max(too_few, default=0) + 1)
        needed = max(needed, self._for_open_requests(open_requests / _HEADROOM), self.settings.min_instances)
        return min(needed, self._instances)

    def _recommend(self, count: int, now_s: float) -> None:
        recent = self._recommendations
        while recent and (recent[-1][1] <= count or recent[0][1] > self._instances):
            recent.pop()
        recent.append((now_s, count))
        while now_s - recent[0][0] >= self.settings.scale_down_after_s:
            recent.popleft()


def _wait_s(stats: ActivityStats) -> float:
    """The mean of those that were answered. If none was, those that wait now may have waited throughout."""
    if stats.successes:
        return stats.queue_s / stats.successes
    return stats.duration_s if stats.queued else 0
