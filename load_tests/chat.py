"""Compares the tokens per second of several chats at once with those of one at a time, on SmolLM2-135M-Instruct.

python -m load_tests.chat [--chats 8] [--tokens 64] [--rounds 3] [--launcher process]
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import openai

from load_tests.report import print_table, progress, verdict
from load_tests.servers import HOST, BenchmarkError, serving, trimaran_command
from trimaran.cli.commands.examples import write_examples

_FLAGS = ["--allow-openai", "--model-control-mode=explicit", "--load-model=chat"]
_TOPICS = ("a lighthouse", "bread", "the Moon", "a long journey by train", "bees", "rain", "an old map", "chess")
_GOAL_RATIO = 2


class _Chat(NamedTuple):
    text: str
    first_token_s: float
    duration_s: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chats", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--launcher", choices=("ray", "process"), default="ray")
    arguments = parser.parse_args()
    if min(arguments.chats, arguments.tokens) < 2 or arguments.rounds < 1:
        parser.error("--chats and --tokens must be 2 or more, and --rounds 1 or more")
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_examples(Path(folder), optional=["chat"])
            with serving([*trimaran_command(arguments.launcher), *_FLAGS], Path(folder)) as server:
                url = f"http://{HOST}:{server.ports['http']}/v1"
                with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
                    _compare(client, arguments.chats, arguments.tokens, arguments.rounds)
    except (BenchmarkError, openai.OpenAIError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _compare(client: openai.OpenAI, count: int, tokens: int, rounds: int) -> None:
    rates: dict[int, list[float]] = {1: [], count: []}
    chats: dict[int, list[_Chat]] = {1: [], count: []}
    _chat(client, 2, 0)
    for _ in range(rounds):
        for at_once, measured in rates.items():
            started_s = time.perf_counter()
            with ThreadPoolExecutor(at_once) as pool:
                chats[at_once] += pool.map(partial(_chat, client, tokens), range(count))
            measured.append(count * tokens / (time.perf_counter() - started_s))
            progress(f"  {at_once} at once: {measured[-1]:.1f} tokens/s")
    if [chat.text for chat in chats[1]] != [chat.text for chat in chats[count]]:
        raise BenchmarkError("an answer among others differs from the same answer alone")
    rows = [
        [
            str(at_once),
            f"{statistics.median(rates[at_once]):.1f}",
            f"{statistics.median(chat.first_token_s for chat in each) * 1000:,.0f}",
            f"{statistics.median(chat.duration_s - chat.first_token_s for chat in each) / (tokens - 1) * 1000:.1f}",
        ]
        for at_once, each in chats.items()
    ]
    print(f"\n{count} greedy chats of {tokens} tokens each, prompts included in the time; medians of {rounds} rounds")
    print_table(["At once", "Tokens/s", "First token ms", "Between tokens ms"], rows)
    ratio = statistics.median(rates[count]) / statistics.median(rates[1])
    print(f"\n{ratio:.2f} times as many; {verdict(f'at least {_GOAL_RATIO} times', ratio >= _GOAL_RATIO)}")


def _chat(client: openai.OpenAI, tokens: int, number: int) -> _Chat:
    started_s = time.perf_counter()
    stream = client.chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": f"Write a story about {_TOPICS[number % len(_TOPICS)]}."}],
        temperature=0,
        max_tokens=tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"min_tokens": tokens},
    )
    chunks = [(time.perf_counter() - started_s, chunk) for chunk in stream]
    usage = chunks[-1][1].usage
    if usage is None or usage.completion_tokens != tokens:
        raise BenchmarkError(f"asked for {tokens} tokens, and got {usage}")
    text = "".join(choice.delta.content or "" for _, chunk in chunks for choice in chunk.choices)
    return _Chat(text, chunks[0][0], chunks[-1][0])


if __name__ == "__main__":
    sys.exit(main())
