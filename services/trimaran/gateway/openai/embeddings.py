"""Embeddings, from a model that takes strings and gives one vector for each."""

from base64 import b64encode
from functools import partial
from typing import Annotated, Literal, cast

import numpy as np
from msgspec import Meta

from trimaran.gateway.bodies.encoder import Steps
from trimaran.gateway.http.call import HttpCall, HttpInference
from trimaran.gateway.http.connection import HttpConnection
from trimaran.gateway.http.json_codec import encode, read_members
from trimaran.gateway.http.request import HttpRequest
from trimaran.gateway.openai.forms import refuse_the_rest, take
from trimaran.model.errors import internal, invalid
from trimaran.model.language import INPUT_TOKENS
from trimaran.model.request import Parameters, Request, Response
from trimaran.model.signature import Signature
from trimaran.model.tensor import Array, Tensor, pack_strings, payload, to_array

_MAX_TEXTS = 2048  # as OpenAI has it
_Text = Annotated[str, Meta(min_length=1)]
_INPUT = cast(type[str | list[str]], _Text | Annotated[list[_Text], Meta(min_length=1, max_length=_MAX_TEXTS)])
_FORMAT = cast(type[str], Literal["float", "base64"])
_VECTOR_TYPES = ("FP16", "BF16", "FP32", "FP64")


def embedding_tensors(signature: Signature) -> tuple[str, str] | None:
    """The names of the input and the output, if the model is of this kind."""
    inputs = [name for name, spec in signature.inputs.items() if not spec.optional]
    vectors = [name for name, spec in signature.outputs.items() if spec.datatype in _VECTOR_TYPES]
    if signature.decoupled or len(inputs) != 1 or len(vectors) != 1 or signature.inputs[inputs[0]].datatype != "BYTES":
        return None
    if any(spec.datatype == "BYTES" for spec in signature.outputs.values()):  # a classifier's labels, beside its scores
        return None
    return inputs[0], vectors[0]


def embed(inference: HttpInference, connection: HttpConnection, http: HttpRequest, name: str, version: str) -> None:
    call = _Embeddings(inference, connection, http, name, version)
    call.read_and_submit(partial(call.read, http.body), version)


class _Embeddings(HttpCall):
    """Sends the texts a batch at a time, each batch when the one before it has been answered."""

    def __init__(
        self, inference: HttpInference, connection: HttpConnection, http: HttpRequest, name: str, version: str
    ) -> None:
        super().__init__(inference, connection, http)
        self.gateway.choose(self, name, version)
        tensors = embedding_tensors(self.model.signature)
        if tensors is None:
            raise invalid(
                f"Invalid parameter 'model': '{name}' is not an embedding model; name one with a single input "
                "of strings, a single output of floats and none of strings"
            )
        self._input, self._output = tensors
        self._texts: list[bytes] = []
        self._vectors: list[Array] = []
        self._is_base64 = False
        self._parameters: Parameters | None = None
        self._awaited_rows = self._tokens = 0

    def read(self, body: bytes) -> Request:
        options = read_members(body, self.gateway.limits.max_json_depth)
        given = options.get("input")
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise invalid("Invalid parameter 'input': send text, not token ids, since the model has its own tokenizer")
        texts = take(options, "input", _INPUT)
        try:
            self._texts = [text.encode() for text in ([texts] if isinstance(texts, str) else texts)]
        except UnicodeError as error:
            raise invalid(f"Invalid parameter 'input': it must be UTF-8: {error}") from None
        self._is_base64 = take(options, "encoding_format", _FORMAT, "float") == "base64"
        if options.get("truncate") is not None:
            self._parameters = {"truncate": take(options, "truncate", bool)}
        refuse_the_rest(options, {"dimensions": self.model.signature.outputs[self._output].shape[-1:]})
        return self._next_request()

    def respond(self, response: Response) -> None:
        if response.failure:
            self.connection.fail(response.failure)
            return
        outputs = {tensor.name: to_array(tensor) for tensor in response.outputs or ()}
        vectors = outputs.get(self._output)
        if vectors is None or not vectors.ndim or vectors.size != self._awaited_rows * vectors.shape[-1]:
            raise internal(f"model '{self.model.name}' did not give one vector for each text in '{self._output}'")
        self._tokens += int(np.sum(outputs.get(INPUT_TOKENS, 0)))
        self._vectors += list(vectors.reshape(self._awaited_rows, -1))
        if len(self._vectors) < len(self._texts):
            self.submit_more(self._next_request())  # vectors of two versions could not be compared
        else:
            self.encode(sum(vector.nbytes for vector in self._vectors), self._steps(), self.reply)

    def _steps(self) -> Steps:
        opening = b'{"object":"list","data":['
        for index, given in enumerate(self._vectors):
            vector = given.astype("<f4")
            embedding = b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()
            yield opening + encode({"object": "embedding", "index": index, "embedding": embedding})
            opening = b","
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        yield b"]," + encode({"model": self.model.name, "usage": usage})[1:]

    def _next_request(self) -> Request:
        signature, done = self.model.signature, len(self._vectors)
        texts = self._texts[done : done + (signature.max_batch_size or 1)]
        self._awaited_rows = len(texts)
        shape = (len(texts), *[1] * (len(signature.inputs[self._input].shape) - 1))
        wanted = [name for name in (self._output, INPUT_TOKENS) if name in signature.outputs]
        tensor = Tensor(self._input, "BYTES", shape, payload(pack_strings(texts)))
        return Request([tensor], wanted, parameters=self._parameters)
