"""One request's answer: when it ends, and how it reaches a reader who may be slow."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from trimaran.backends.interface import Host
from trimaran.backends.llm.engine import Prompt, Token
from trimaran.backends.llm.tensors import GenerationRequest
from trimaran.backends.llm.text import Detokenizer, StopFinder
from trimaran.model import language as names
from trimaran.model.errors import Failure
from trimaran.model.request import STREAM_WINDOW_BYTES, Response, failed
from trimaran.model.tensor import from_array


class StreamSender:
    """Sends one stream's responses in order, and never waits for its reader.

    `Host.send` cannot wait before a stream has sent a whole window, which few answers do. One that does gets a thread
    to wait on. What queues for that thread is bounded by the model's context.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._sent_bytes = 0
        self._backlog: SimpleQueue[Response] | None = None

    def send(self, response: Response) -> None:
        if self._backlog is None and self._sent_bytes < STREAM_WINDOW_BYTES:
            self._sent_bytes += response.credit_bytes
            self._host.send(response)
            return
        if self._backlog is None:
            self._backlog = SimpleQueue()
            threading.Thread(target=self._drain, args=(self._backlog,), name="long-answer", daemon=True).start()
        self._backlog.put(response)

    def _drain(self, backlog: SimpleQueue[Response]) -> None:
        while not (response := backlog.get()).final:
            self._host.send(response)
        self._host.send(response)


class Answer:
    def __init__(
        self,
        generation: GenerationRequest,
        prompt: Prompt,
        decode: Callable[[list[int]], str],
        sender: StreamSender,
        arrived_s: float,
    ) -> None:
        self.prompt = prompt
        self.arrived_s = self.last_token_s = arrived_s
        self.tokens = 0
        self.has_ended = False
        self._generation = generation
        self._sender = sender
        self._detokenizer = Detokenizer(decode, prompt.token_ids)
        self._stops = StopFinder(
            generation.sampling.stop_strings, keeps_stop=generation.sampling.include_stop_str_in_output
        )
        self._logprob = 0.0
        self._unsent = [generation.text] if generation.repeats_text else []
        self._sent_tokens = 0

    def add(self, token: Token) -> None:
        self.tokens += 1
        self._logprob += token.logprob
        is_stop_token = token.id in self.prompt.stop_token_ids
        is_last = is_stop_token or self.tokens >= self.prompt.max_tokens
        is_output = not is_stop_token or self._generation.sampling.include_stop_str_in_output
        text = self._detokenizer.add(token.id) if is_output else ""
        if is_last:
            text += self._detokenizer.rest()
        if self.tokens > self._generation.sampling.min_tokens:
            text = self._stops.add(text, is_last=is_last)
        self._unsent.append(text)
        if is_stop_token or self._stops.has_stopped:
            self._send("stop")
        elif is_last:
            self._send("length")
        elif text and self._generation.is_streamed:
            self._send(None)

    def fail(self, failure: Failure) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._sender.send(failed(self.prompt.key, failure))

    def _send(self, finish_reason: str | None) -> None:
        values = {
            names.TEXT_OUTPUT: ("".join(self._unsent), object),
            names.FINISH_REASON: (str(finish_reason), object),  # "None" until the end, as in Triton
            names.CUMULATIVE_LOGPROB: (self._logprob, np.float32),
            names.INPUT_TOKENS: (len(self.prompt.token_ids), np.uint32),
            names.OUTPUT_TOKENS: (self.tokens - self._sent_tokens, np.uint32),
        }
        outputs = [from_array(name, np.array([values[name][0]], values[name][1])) for name in self._generation.outputs]
        self._unsent, self._sent_tokens = [], self.tokens
        self.has_ended = finish_reason is not None
        self._sender.send(Response(self.prompt.key, outputs, self.has_ended))
