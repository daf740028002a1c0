"""The engine is stepped by hand, so that prompts join and leave at chosen steps."""

from collections import Counter, defaultdict

import pytest
import torch

from tests.backends.llm.hosted import cache_bytes
from tests.backends.llm.tiny import ARCHITECTURES, END, Reference, write_model
from trimaran.backends.interface import Instance, Model
from trimaran.backends.llm.engine import Dropped, Prompt, Token
from trimaran.backends.llm.sampler import TokenSampler
from trimaran.backends.llm.sampling import Sampling
from trimaran.backends.llm.settings import read_settings
from trimaran.backends.llm.transformers_engine import PROMPT_TOKENS_PER_STEP, TransformersEngine

pytestmark = pytest.mark.slow

GREEDY = Sampling(temperature=0)


def engine_of(folder):
    return TransformersEngine(read_settings(Model("m", 1, folder), {}, None), Instance("m_0_0", "CPU", 0, 1))


def prompt(key, token_ids, sampling=GREEDY):
    return Prompt(key, token_ids, sampling, 1000, frozenset([END]))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_answers_equal_generates_whoever_joins_and_leaves(architecture, tmp_path):
    engine, reference = engine_of(write_model(tmp_path, architecture)), Reference(tmp_path)
    # By key: the text, and the steps at which it joins and leaves.
    plan = {0: ("Hello", 0, 30), 1: ("a longer prompt " * 40, 2, 14), 2: ("x", 3, 20), 3: ("two at once", 3, 9)}
    plan[4] = ("after the longest has gone", 16, 30)
    made = defaultdict(list)
    for step in range(30):
        engine.remove([key for key, (_, _, leaves) in plan.items() if leaves == step])
        for key, (text, joins, _) in plan.items():
            if joins == step:
                engine.add(prompt(key, reference.prompt(text)))
        for token in engine.step():
            made[token.key].append(token.id)
    for key, (text, _, _) in plan.items():
        assert len(made[key]) >= 4
        assert made[key] == reference.tokens(text, len(made[key]), eos_token_id=None), text


def test_a_long_prompt_does_not_hold_up_an_answer_and_leaving_frees_its_cache(llama):
    engine = engine_of(llama)
    engine.add(prompt(1, [5]))
    engine.step()
    token_bytes = cache_bytes(engine)
    engine.add(prompt(2, [7] * 3 * PROMPT_TOKENS_PER_STEP))
    assert [[token.key for token in engine.step()] for _ in range(3)] == [[1], [1], [1, 2]]
    assert cache_bytes(engine) == 2 * 3 * PROMPT_TOKENS_PER_STEP * token_bytes
    engine.remove([2])
    assert cache_bytes(engine) == 4 * token_bytes
    engine.add(prompt(3, [7] * 3 * PROMPT_TOKENS_PER_STEP))
    engine.step()
    engine.remove([1, 3])
    assert cache_bytes(engine) == 0


def test_a_prompt_that_fails_is_dropped_alone(llama):
    engine, reference = engine_of(llama), Reference(llama)
    engine.add(prompt(1, reference.prompt("Hello")))
    engine.add(prompt(2, [10**6]))
    first, dropped = engine.step()
    assert isinstance(dropped, Dropped) and dropped.key == 2
    engine.remove([2])
    assert [first.id, engine.step()[0].id] == reference.tokens("Hello", 2)


def draws(logits, count=400, token_ids=(0,), **options):
    sampler = TokenSampler(prompt(1, list(token_ids), Sampling(seed=1, **options)))
    return [sampler.sample(torch.tensor(logits)).id for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"logit_bias": {0: -100}}, [0, 0.6, 0.3, 0.1]),
        ({"min_tokens": 10**6}, [0.714, 0, 0.214, 0.071]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, expected):
    counts = Counter(draws(torch.tensor([0.5, 0.3, 0.15, 0.05]).log().tolist(), 1000, **options))
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=0.045)
    assert set(counts) == {token for token, share in enumerate(expected) if share}


def test_penalties_count_the_right_tokens():
    logits = [3.0, 0.0, 2.5]
    assert draws(logits, 4, temperature=0, presence_penalty=1) == [0, 2, 0, 0]
    assert draws(logits, 4, temperature=0, frequency_penalty=1) == [0, 2, 0, 2]
    assert draws(logits, 2, temperature=0, repetition_penalty=2.0) == [2, 0]  # this one counts the prompt too


def test_a_logprob_is_the_models_own_whatever_the_sampling():
    sampler = TokenSampler(prompt(1, [0], Sampling(temperature=0, logit_bias={1: 50}))._replace(wants_logprobs=True))
    assert sampler.sample(torch.tensor([0.75, 0.25]).log()) == Token(1, 1, pytest.approx(-1.386294))
