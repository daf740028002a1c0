"""A worker's part in implicit state: it reads the initial states' files, and keeps states that stay in place."""

from collections import defaultdict
from itertools import count
from math import prod
from pathlib import Path

from trimaran.backends.config import states
from trimaran.backends.interface import Config
from trimaran.model.datatypes import ELEMENT_BYTES
from trimaran.model.request import Request, Response
from trimaran.model.tensor import Tensor, payload
from trimaran.wire.messages import SLOT_INPUT

_TICKET_BYTES = 8


def read_initial_states(config: Config, folder: Path) -> dict[str, bytes]:
    names = {initial.get("data_file") for state in states(config) for initial in state.get("initial_state", ())}
    return {name: (folder / "initial_state" / name).read_bytes() for name in names if name}


class StatesInPlace:
    """Keeps a state's data here, and gives the scheduler a ticket in its stead, which comes back with the next request.

    So the scheduler still knows each state's shape, and still decides whether an output becomes the state. A state
    travels as usual if clients may ask for it, if it holds strings, or if it is no larger than a ticket.
    """

    def __init__(self, config: Config) -> None:
        outputs = {tensor["name"] for tensor in config["output"]}
        self._input_names = {
            state["output_name"]: state["input_name"]
            for state in states(config)
            if state["use_same_buffer_for_input_output"] and state["output_name"] not in outputs
        }
        self._tickets = count()
        # By slot and input: the data that the last request got, and what it made. A slot's next sequence clears it.
        self._kept: defaultdict[tuple[bytes, str], dict[bytes, bytes]] = defaultdict(dict)
        self._slots: dict[int, bytes] = {}  # by call, until it ends

    @classmethod
    def if_needed(cls, config: Config) -> "StatesInPlace | None":
        return cls(config) if any(state["use_same_buffer_for_input_output"] for state in states(config)) else None

    def redeem(self, requests: list[Request]) -> None:
        """Replaces each ticket in the requests with its state."""
        for request in requests:
            slot = request.inputs.pop()
            assert slot.name == SLOT_INPUT
            if not request.sequence_id:  # a filler
                continue
            self._slots[request.call] = bytes(slot.data)
            for tensor in request.inputs:
                if tensor.name in self._input_names.values():
                    key = (self._slots[request.call], tensor.name)
                    kept = self._kept.pop(key, {})
                    if len(tensor.data) == _TICKET_BYTES and _outweighs_a_ticket(tensor):
                        ticket = bytes(tensor.data)
                        self._kept[key][ticket] = kept[ticket]
                        tensor.data = payload(kept[ticket])

    def keep(self, response: Response) -> Response:
        """In place, from any thread. Only a final response's state stays, so that a stream cannot pile them up."""
        slot = self._slots.pop(response.call, None) if response.final else None
        if slot is None or not response.outputs:
            return response
        for index, tensor in enumerate(response.outputs):
            if tensor.name in self._input_names and _outweighs_a_ticket(tensor):
                ticket = next(self._tickets).to_bytes(_TICKET_BYTES)
                self._kept[slot, self._input_names[tensor.name]][ticket] = bytes(tensor.data)
                response.outputs[index] = Tensor(tensor.name, tensor.datatype, tensor.shape, ticket)
        return response


def _outweighs_a_ticket(tensor: Tensor) -> bool:
    return prod(tensor.shape) * ELEMENT_BYTES[tensor.datatype] > _TICKET_BYTES
