"""Notices outputs that differ from the model's config. They are sent all the same, as Triton sends them."""

import logging
from collections.abc import Collection

from trimaran.backends.interface import Config
from trimaran.backends.python.response import InferenceResponse
from trimaran.model.request import Response
from trimaran.model.signature import Signature, TensorSpec, fits
from trimaran.model.tensor import Tensor, format_shape

_KEPT_LAYOUTS = 4096

logger = logging.getLogger(__name__)


class OutputCheck:
    """Every response passes through here, so a layout is examined only when it is new."""

    def __init__(self, config: Config) -> None:
        self._signature = Signature(config)
        self._known: set[tuple[object, ...]] = set()
        self._logged: set[tuple[str, str]] = set()

    def check(self, given: InferenceResponse, sent: Response, wanted: Collection[str], rows: int) -> None:
        """`sent` holds those of the `given` outputs that are `wanted`, by a request of `rows` rows."""
        outputs = sent.outputs
        if outputs is None:
            return
        for tensor in outputs:
            if (tensor.name, tensor.datatype, tensor.shape, rows) not in self._known:
                self._examine(sent.call, tensor, rows)
        if len(outputs) != len(wanted):
            self._find_missing(sent.call, [tensor._name for tensor in given._tensors], wanted)

    def report(self, call: int, output: str, aspect: str, problem: str) -> None:
        if (output, aspect) not in self._logged:
            self._logged.add((output, aspect))
            logger.warning("%s. Such responses are sent as they are, and not logged again", problem)

    def _examine(self, call: int, tensor: Tensor, rows: int) -> None:
        if len(self._known) >= _KEPT_LAYOUTS:
            self._known.clear()
        self._known.add((tensor.name, tensor.datatype, tensor.shape, rows))
        spec = self._signature.outputs.get(tensor.name)
        if spec is None:  # a sequence's state, which the scheduler checks
            return
        if tensor.datatype != spec.datatype:
            self._differs(call, tensor.name, "type", tensor.datatype, spec.datatype)
        if not fits(tensor.shape, shape := self._shape(spec, rows)):
            self._differs(call, tensor.name, "shape", format_shape(tensor.shape), format_shape(shape))

    def _shape(self, spec: TensorSpec, rows: int) -> tuple[int, ...]:
        """A stream's responses may each have any number of rows."""
        has_rows = spec.is_batched and not self._signature.decoupled
        return (rows, *spec.model_shape[1:]) if has_rows else spec.model_shape

    def _differs(self, call: int, output: str, aspect: str, found: str, expected: str) -> None:
        subject = f"output '{output}' of model '{self._signature.model}'"
        self.report(call, output, aspect, f"{subject} has {aspect} {found}, but its config calls for {expected}")

    def _find_missing(self, call: int, given: list[str], wanted: Collection[str]) -> None:
        signature = self._signature
        if signature.decoupled and not (given and signature.outputs.keys().isdisjoint(given)):
            return  # a stream's responses may each hold some of the outputs, or none
        for name in wanted:
            if name not in given and name in signature.outputs:
                problem = f"model '{signature.model}' did not give output '{name}', which its config lists"
                self.report(call, name, "presence", f"{problem}; it gave {given or 'none'}")
