"""The answer to POST /v2/models/NAME/infer: JSON, with or without binary tensors after it."""

from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct

from trimaran.gateway.bodies.compression import WINDOW_BITS, compress
from trimaran.gateway.bodies.encoder import Steps
from trimaran.gateway.bodies.outbox import LARGE_ANSWER_BYTES
from trimaran.gateway.http.call import HttpCall
from trimaran.gateway.http.json_codec import encode, encode_elements, encode_elements_in_steps
from trimaran.gateway.http.writer import JSON
from trimaran.gateway.outputs import OutputOptions, classify_outputs, size_of, write_to_regions
from trimaran.gateway.shared_memory.regions import RegionSlice
from trimaran.model.request import Parameters, Response
from trimaran.model.tensor import Payload, Tensor

BINARY_SIZE = "binary_data_size"


class _Template(Struct, frozen=True):
    """What an answer has from the layout of its outputs. They are given by index."""

    start: bytes  # the JSON, from after its opening brace to the first elements
    in_json: list[tuple[int, bytes]]  # each with the JSON that follows its elements
    in_tail: list[int]
    tail_bytes: int
    size_bytes: int  # of all the outputs


class InferAnswer(HttpCall):
    binary_headers = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
    is_binary = False  # whether outputs are wanted as binary data
    exceptions: tuple[str, ...] = ()  # to that
    output_options: OutputOptions = {}  # noqa: RUF012 (replaced, never changed)

    def respond(self, response: Response) -> None:
        if response.failure:
            self.connection.fail(response.failure)
            return
        outputs, accepted = response.outputs or [], self.http.headers.get(b"accept-encoding")
        encoding = _choose_encoding(accepted) if accepted else b""
        if self.output_options or encoding or response.parameters:
            self._answer_in_steps(list(outputs), response.parameters, encoding)
            return
        template = self._template(outputs)
        if template.size_bytes >= LARGE_ANSWER_BYTES:
            if template.size_bytes - template.tail_bytes >= LARGE_ANSWER_BYTES:
                self._answer_in_steps(outputs, None, b"")
                return
            self.gateway.answers.require(template.size_bytes)
        text = b'{"id":%b,%b' % (encode(self.id), template.start) if self.id else b"{" + template.start
        for index, following in template.in_json:
            text += encode_elements(outputs[index]) + following
        pieces: list[Payload] = [text]
        for index in template.in_tail:
            pieces.append(outputs[index].data)
        headers = self.binary_headers % len(text) if template.tail_bytes else JSON
        self.connection.reply_in_pieces(headers, pieces, len(text) + template.tail_bytes)

    def _answer_in_steps(self, outputs: list[Tensor], parameters: Parameters | None, encoding: bytes) -> None:
        write_to_regions(outputs, self.output_options)
        steps = self._steps(outputs, parameters, encoding)
        self.encode(size_of(outputs), compress(steps, encoding) if encoding else steps, self.reply)

    def _steps(self, outputs: list[Tensor], parameters: Parameters | None, encoding: bytes) -> Steps:
        yield from classify_outputs(outputs, self.output_options)
        template = self._new_template(outputs) if self.output_options else self._template(outputs)
        envelope = self.envelope() | ({"parameters": parameters} if parameters else {})
        yield (text := encode(envelope)[:-1] + template.start[template.start.index(b',"outputs":') :])
        text_bytes = len(text)
        for index, following in template.in_json:
            for text in encode_elements_in_steps(outputs[index]):
                text_bytes += len(text)
                yield text
            text_bytes += len(following)
            yield following
        self.content_headers = self.binary_headers % text_bytes if template.tail_bytes else JSON
        if encoding:
            self.content_headers += b"Content-Encoding: %b\r\n" % encoding
        for index in template.in_tail:
            yield outputs[index].data

    def _template(self, outputs: list[Tensor]) -> _Template:
        key: tuple[object, ...] = (self.is_binary, self.exceptions)
        for tensor in outputs:
            key += (tensor.name, tensor.datatype, tensor.shape, len(tensor.data))
        template: _Template = self.model.reply_heads.get(key) or self.model.remember(key, self._new_template(outputs))
        return template

    def _new_template(self, outputs: list[Tensor]) -> _Template:
        entries, in_json, in_tail = [], [], []
        for index, tensor in enumerate(outputs):
            entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            entries.append(entry)
            if type(self.output_options.get(tensor.name)) is RegionSlice:
                continue
            if self.is_binary != (tensor.name in self.exceptions):
                entry["parameters"] = {BINARY_SIZE: len(tensor.data)}
                in_tail.append(index)
            else:
                entry["data"] = Raw(b"\0")  # which JSON holds nowhere else
                in_json.append(index)
        text = encode({"model_name": self.model.name, "model_version": self.model.version, "outputs": entries})
        start, *following = text[1:].split(b"\0")
        tail_bytes = size_of([outputs[index] for index in in_tail])
        return _Template(start, list(zip(in_json, following, strict=True)), in_tail, tail_bytes, size_of(outputs))


@lru_cache(maxsize=64)
def _choose_encoding(accepted: bytes) -> bytes:
    """The first of those with the highest weight."""
    chosen, best = b"", 0.0
    for offer in accepted.lower().replace(b" ", b"").split(b","):
        encoding, _, weight_text = offer.partition(b";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best and (encoding in WINDOW_BITS or encoding == b"identity"):
            chosen, best = encoding, weight
    return chosen if chosen in WINDOW_BITS else b""
