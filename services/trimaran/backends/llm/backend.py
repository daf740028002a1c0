"""Serves a language model with the tensors and the model.json of Triton's vLLM backend."""

import logging
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from time import monotonic

from trimaran.backends.interface import Backend, Config, Instance
from trimaran.backends.llm import tensors
from trimaran.backends.llm.answer import Answer, StreamSender
from trimaran.backends.llm.engine import Engine, Prompt
from trimaran.backends.llm.engine_loop import EngineLoop
from trimaran.backends.llm.metrics import TokenMetrics
from trimaran.backends.llm.settings import read_settings
from trimaran.backends.llm.text import Vocabulary
from trimaran.backends.parameters import load_error
from trimaran.model.errors import ServingError, invalid
from trimaran.model.language import CUMULATIVE_LOGPROB
from trimaran.model.request import Request, Response, failed

logger = logging.getLogger(__name__)

# Each with the package that it needs, and the extra that has it.
_ENGINES = {
    "transformers": ("trimaran.backends.llm.transformers_engine:TransformersEngine", "torch", "llm"),
    "vllm": ("trimaran.backends.llm.vllm_engine:VllmEngine", "vllm", "vllm"),
}


class LlmBackend(Backend):
    def complete_config(self, config: Config) -> Config:
        return tensors.complete(config)

    def load(self, config: Config, instance: Instance) -> None:
        tensors.check(self.model, config)
        settings = read_settings(self.model, config, instance.precision)
        implementation, package, extra = _ENGINES[settings.engine]
        if find_spec(package) is None:
            fix = f'run `pip install ".[{extra}]"` in a checkout of Trimaran'
            raise load_error(self.model, f"it needs the package {package}, which is not installed: {fix}")
        try:
            self._vocabulary = Vocabulary(settings)
            self._engine: Engine = resolve_name(implementation)(settings, instance)
        except Exception as error:  # each file's reader has errors of its own
            raise load_error(self.model, f"{settings.engine} cannot load it: {error}") from error
        self._loop = EngineLoop(self._engine, self.host, TokenMetrics(self.host, self.model, instance.name))
        logger.info("'%s' runs on %s, with a context of %d", instance.name, settings.engine, self._engine.max_length)

    def execute(self, requests: list[Request]) -> list[Response]:
        refusals = []
        for request in requests:
            try:
                answer = self._begin(request)
            except ServingError as error:
                refusals.append(failed(request.call, error.failure))
            else:
                self._loop.admit(answer)
        return refusals

    def close(self) -> None:
        self._loop.close()

    def _begin(self, request: Request) -> Answer:
        arrived_s = monotonic() - request.queued_us / 1e6
        generation = tensors.read_generation(request)
        sampling, vocabulary = generation.sampling, self._vocabulary
        if generation.is_chat:
            text, token_ids = vocabulary.encode_chat(generation.text, self._engine.max_length)
            generation = generation._replace(text=text)
        else:
            token_ids = vocabulary.encode(generation.text, self._engine.max_length)
        size = self._engine.vocabulary_size
        if (highest := max([*token_ids, *sampling.logit_bias, *sampling.stop_token_ids])) >= size:
            raise invalid(f"the request names token {highest}, but the model's tokens are 0 to {size - 1}")
        if sampling.max_tokens and sampling.min_tokens > sampling.max_tokens:
            raise invalid(f"min_tokens is more than max_tokens, which is {sampling.max_tokens}; raise that too")
        room = self._engine.max_length - len(token_ids)
        stops = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else vocabulary.end_token_ids)
        max_tokens = min(sampling.max_tokens or room, room)
        prompt = Prompt(request.call, token_ids, sampling, max_tokens, stops, CUMULATIVE_LOGPROB in generation.outputs)
        decode = partial(vocabulary.decode, skip_special=sampling.skip_special_tokens)
        return Answer(generation, prompt, decode, StreamSender(self.host), arrived_s)
