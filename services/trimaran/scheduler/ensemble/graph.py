"""Which steps of an ensemble can run, as its tensors appear. No I/O."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from trimaran.model.tensor import Tensor

# Stands for the ensemble's own outputs where a step's index is expected.
OUTPUTS = -1
_INPUTS = -2


@dataclass(frozen=True)
class Step:
    inputs: Mapping[str, str]  # the model's input name -> the ensemble's tensor name
    outputs: Mapping[str, str]  # the model's output name -> the ensemble's tensor name
    decoupled: bool = False


class StepGraph:
    """The part of an ensemble that some of its outputs need."""

    def __init__(self, steps: Sequence[Step], input_names: Collection[str], output_names: Collection[str]) -> None:
        self.input_names = input_names
        producers = {tensor: index for index, step in enumerate(steps) for tensor in step.outputs.values()}
        needed_tensors: set[str] = set()
        unvisited = list(output_names)
        while unvisited:
            tensor = unvisited.pop()
            if tensor not in needed_tensors:
                needed_tensors.add(tensor)
                if tensor in producers:
                    unvisited += steps[producers[tensor]].inputs.values()

        self.steps: dict[int, Step] = {}
        for index, step in enumerate(steps):
            if outputs := {name: tensor for name, tensor in step.outputs.items() if tensor in needed_tensors}:
                self.steps[index] = Step(step.inputs, outputs, step.decoupled)
        self.steps[OUTPUTS] = Step({name: name for name in output_names}, {})

        self.readers: dict[str, list[int]] = {tensor: [] for tensor in (*needed_tensors, *input_names)}
        for index, step in self.steps.items():
            for tensor in set(step.inputs.values()):
                self.readers[tensor].append(index)

        self.downstream = {index: self._downstream_of(index) for index in self.steps}
        decoupled = [index for index, step in self.steps.items() if step.decoupled]
        streaming_steps = {*decoupled, *(later for index in decoupled for later in self.downstream[index])}
        # Tensors that can have many values in one request.
        self.streamed = {tensor for index in streaming_steps for tensor in self.steps[index].outputs.values()}

        # For a PlainWalk, by step: the steps that read what it makes, and where each of its own inputs is made.
        made = {index: step.outputs for index, step in self.steps.items()}
        made[_INPUTS] = {name: name for name in input_names}
        self.followers = {
            index: list(dict.fromkeys(reader for tensor in outputs.values() for reader in self.readers[tensor]))
            for index, outputs in made.items()
        }
        self.followers[_INPUTS] += [index for index, step in self.steps.items() if not step.inputs]
        self.source_counts = Counter(reader for readers in self.followers.values() for reader in readers)
        sources = {tensor: (index, name) for index, outputs in made.items() for name, tensor in outputs.items()}
        self.wiring = {
            index: [(name, *sources[tensor]) for name, tensor in step.inputs.items() if tensor in sources]
            for index, step in self.steps.items()
        }

    def _downstream_of(self, start: int) -> set[int]:
        found: set[int] = set()
        unvisited = [start]
        while unvisited:
            for tensor in self.steps[unvisited.pop()].outputs.values():
                unvisited += set(self.readers[tensor]) - found
                found.update(self.readers[tensor])
        return found


class PlainWalk:
    """One request's way through a graph that streams nothing. It finds what a StreamingWalk would, with less work."""

    __slots__ = ("_given", "_graph", "ready")

    def __init__(self, graph: StepGraph, inputs: list[Tensor]) -> None:
        self.ready: list[tuple[int, list[Tensor]]] = []  # each with its inputs; whoever runs one removes it
        self._graph = graph
        self._given: dict[int, dict[int, list[Tensor]]] = {}  # by step that is not ready: what its sources have made
        self.advance(_INPUTS, inputs)

    def advance(self, index: int, outputs: list[Tensor]) -> None:
        graph = self._graph
        for follower in graph.followers[index]:
            given = self._given.pop(follower, {})
            given[index] = outputs
            if len(given) < graph.source_counts[follower]:
                self._given[follower] = given
                continue
            inputs = []
            for name, source, made_as in graph.wiring[follower]:
                for tensor in given[source]:
                    if tensor.name == made_as:
                        inputs.append(Tensor(name, tensor.datatype, tensor.shape, tensor.data))
                        break
            self.ready.append((follower, inputs))


class StreamingWalk:
    """One request's way through a graph.

    A step is ready when each of its tensors has a value or is known to have none. The nth values of streamed tensors
    go together, and a tensor that is not streamed goes with all of them.
    """

    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        self._values: dict[int, dict[str, deque[Tensor | None]]] = {
            index: {tensor: deque() for tensor in step.inputs.values()} for index, step in graph.steps.items()
        }

    def start(self, inputs: Iterable[Tensor]) -> list[tuple[int, list[Tensor]]]:
        """The steps that are ready, each with its inputs under its model's names."""
        given = {tensor.name: tensor for tensor in inputs}
        ready = self._publish({name: given.get(name) for name in self._graph.input_names})
        return ready + [(index, []) for index, step in self._graph.steps.items() if not step.inputs]

    def advance(self, index: int, outputs: Iterable[Tensor]) -> list[tuple[int, list[Tensor]]]:
        """The steps that one response of step `index` makes ready."""
        given = {tensor.name: tensor for tensor in outputs}
        return self._publish({tensor: given.get(name) for name, tensor in self._graph.steps[index].outputs.items()})

    def is_held_up(self, index: int) -> bool:
        """Whether the step still lacks a tensor that comes only once, so that a stream would pile up before it."""
        return any(not queue and name not in self._graph.streamed for name, queue in self._values[index].items())

    def _publish(self, tensors: Mapping[str, Tensor | None]) -> list[tuple[int, list[Tensor]]]:
        readers = {}
        for name, value in tensors.items():
            for index in self._graph.readers[name]:
                readers[index] = self._values[index]
                readers[index][name].append(value)

        ready = []
        streamed = self._graph.streamed
        for index, queues in readers.items():
            while all(queues.values()):
                values = {name: queue.popleft() if name in streamed else queue[0] for name, queue in queues.items()}
                inputs = [
                    Tensor(name, value.datatype, value.shape, value.data)
                    for name, tensor in self._graph.steps[index].inputs.items()
                    if (value := values[tensor]) is not None
                ]
                ready.append((index, inputs))
                if streamed.isdisjoint(queues):
                    queues.clear()  # it runs once, and its tensors can be freed
                    break
        return ready
