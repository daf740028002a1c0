"""Look-ahead: a busy instance gets its next batch early, so that its device does not wait for the scheduler.

Until it starts, such a batch is still part of the queue. Whenever the queue would have treated it otherwise, it is
recalled. The worker decides whether a recall is in time, so a request never runs twice.
"""

from collections.abc import Collection
from itertools import count

from trimaran.scheduler.batching.interface import NEVER, Batch, Batcher
from trimaran.scheduler.job import Job
from trimaran.scheduler.pool.instance import Instance
from trimaran.wire.messages import Recall

batch_numbers = count(1)

# A worker answers a recall much sooner, unless it is frozen or its model holds the GIL.
_RECALL_TIMEOUT_NS = 10_000_000


class LookAhead:
    """The batches of one pool that are ahead."""

    def __init__(self, instances: Collection[Instance]) -> None:
        self.batches: dict[Instance, Batch] = {}  # oldest first
        self._instances = instances

    @property
    def requests(self) -> int:
        return sum(len(batch.requests) for batch in self.batches.values())

    def take(self, batcher: Batcher) -> list[tuple[Instance, Batch]]:
        """What to send now. The instance that has been busy longest is likely to be free first, and goes first."""
        if any(batch.is_recalled for batch in self.batches.values()):  # it is first in the queue, and not back yet
            return []
        takers = [each for each in self._instances if each.takes_ahead and each not in self.batches]
        taken = []
        for instance in sorted(takers, key=lambda each: each.batch_started_ns):
            if not (batch := batcher.take_ahead(is_only_instance=len(self._instances) == 1)):
                break
            batch.number = next(batch_numbers)
            self.batches[instance] = batch
            taken.append((instance, batch))
        return taken

    def recall(self, instance: Instance) -> None:
        if (batch := self.batches.get(instance)) and not batch.is_recalled:
            batch.is_recalled = True
            instance.has_recalled = True
            instance.worker.send_side(Recall(batch.number))

    def recall_all(self) -> None:
        for instance in self.batches:
            self.recall(instance)

    def recall_for(self, job: Job, batcher: Batcher) -> None:
        """The job has just been queued, and its priority may put it before some of them."""
        for instance, batch in self.batches.items():
            if batcher.must_recall(batch, job, is_only_instance=len(self._instances) == 1):
                self.recall(instance)

    def recall_overtaken(self, ended: Batch) -> None:
        """One that still waits when a later batch has ended is behind a slow one."""
        for instance, batch in self.batches.items():
            if batch.number < ended.number:
                self.recall(instance)

    def review(self, now_ns: int, idle_instances: int) -> int:
        """Recalls those that time out, and one for each idle instance. Returns when to look again."""
        wake_ns = NEVER
        for instance, batch in self.batches.items():
            if idle_instances > 0 or batch.due_ns <= now_ns:
                self.recall(instance)
            if batch.is_recalled:
                batch.recall_due_ns = min(batch.recall_due_ns, now_ns + _RECALL_TIMEOUT_NS)
            if now_ns < batch.recall_due_ns < NEVER:  # it may yet come back, for an idle instance to take
                idle_instances -= 1
                wake_ns = min(wake_ns, batch.recall_due_ns)
            elif batch.due_ns > now_ns:
                wake_ns = min(wake_ns, batch.due_ns)
        return wake_ns

    def timed_out(self, batcher: Batcher, now_ns: int) -> list[Job]:
        """Jobs whose timeouts cannot wait any longer for their batch to come back."""
        unheard = [batch for batch in self.batches.values() if max(batch.due_ns, batch.recall_due_ns) <= now_ns]
        return [job for batch in unheard for job in batcher.timed_out(batch, now_ns)]
