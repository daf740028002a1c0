"""Which requests are worth padding to one length. Only shapes are read here; the worker does the padding."""

from collections.abc import Iterable
from itertools import islice
from math import inf

from trimaran.model.errors import invalid
from trimaran.model.request import Request
from trimaran.model.settings import Padding
from trimaran.scheduler.job import Job

# How far into the queue to look for similar lengths, in full batches. It keeps the cost flat as the queue grows.
_SEEN_BATCHES = 4


class Lengths:
    def __init__(self, padding: Padding, max_rows: int) -> None:
        self.axes = padding.input_axes()
        self._max_rows = max_rows
        self.seen_rows = _SEEN_BATCHES * max_rows

    def of(self, request: Request) -> int:
        """At least 1, so that no batch has size 0."""
        for tensor in request.inputs:
            if axis := self.axes.get(tensor.name):
                return tensor.shape[axis] or 1
        return 1

    def check(self, request: Request) -> None:
        lengths = {tensor.name: tensor.shape[axis] for tensor in request.inputs if (axis := self.axes.get(tensor.name))}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
            raise invalid(f"the inputs that are padded together must have the same length, but {found}")

    def padded_size(self, jobs: list[Job]) -> int:
        return sum(job.request.rows for job in jobs) * max(self.of(job.request) for job in jobs)

    def pick(self, waiting: Iterable[Job], fixed_size: float) -> list[Job]:
        """The first job, and as many of those nearest in length as wastes least for each row. Order is kept.

        A batch wastes its fixed cost and its padding. So where the fixed cost is high, as on a GPU, batches are full,
        and where it is low only close lengths mix.
        """
        jobs = list(islice(waiting, self.seen_rows))
        # Each side of the first job, as a stack of (length, position) with the nearest and then the oldest on top.
        (longest, _), *others = [(self.of(job.request), position) for position, job in enumerate(jobs)]
        shorter = sorted((each for each in others if each[0] <= longest), key=lambda each: (each[0], -each[1]))
        longer = sorted((each for each in others if each[0] > longest), reverse=True)

        chosen, rows, waste = [0], jobs[0].request.rows, fixed_size
        best_count, least_waste_per_row = 1, waste / rows
        while shorter or longer:
            shorter_waste = (longest - shorter[-1][0]) * jobs[shorter[-1][1]].request.rows if shorter else inf
            longer_waste = (longer[-1][0] - longest) * rows if longer else inf
            length, position = (shorter if shorter_waste <= longer_waste else longer).pop()
            rows += jobs[position].request.rows
            if rows > self._max_rows:
                break
            chosen.append(position)
            longest = max(longest, length)
            waste += min(shorter_waste, longer_waste)
            if waste / rows <= least_waste_per_row:
                best_count, least_waste_per_row = len(chosen), waste / rows
        return [jobs[position] for position in sorted(chosen[:best_count])]
