"""`preserve_ordering`: responses leave in the order in which their requests were sent to instances."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from trimaran.model.request import Response
from trimaran.scheduler.job import Job


class InOrder:
    def __init__(self, deliver: Callable[[Job, Response], None]) -> None:
        self._deliver = deliver
        self._held: OrderedDict[Job, list[Response]] = OrderedDict()

    def expect(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._held.setdefault(job, [])

    def deliver(self, job: Job, response: Response) -> None:
        """A job that never ran has no place in the order, and is answered at once."""
        if job not in self._held:
            self._deliver(job, response)
            return
        self._held[job].append(response)
        while self._held:
            first, responses = next(iter(self._held.items()))
            if not responses:
                return
            response = responses.pop(0)
            if response.final:
                del self._held[first]
            self._deliver(first, response)
