"""What the property tests and the fuzzer share: a check that holds for any bytes, and good inputs to start from."""

import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

LONGEST_INPUT_BYTES = 4096
_WORD = re.compile(rb'"[^"\n]*"|[\w.+-]+|.', re.DOTALL)

NUMBERS = b"0 1 -1 2 255 256 0.5 -0 1e999 1e-999 1e39 NaN -Infinity 2147483648 9223372036854775808".split()
NUMBERS += [b"18446744073709551616", b"-9223372036854775809", b"9" * 400]
BINARY = [bytes([byte]) * count for byte in (0, 1, 0x7F, 0x80, 0xFF) for count in (1, 4, 9)]


class Target(NamedTuple):
    check: Callable[[bytes], bool]  # raises on a fault, and returns whether the parser accepted the input
    seeds: list[bytes]  # each is accepted
    words: list[bytes]  # worth trying anywhere in them


def mutations(target: Target, count: int, seed: int) -> Iterator[bytes]:
    """Seeds with a few words or bytes changed. Half the words that are put in come from other seeds."""
    rng = random.Random(seed)
    known = _WORD.findall(b"".join(target.seeds))
    for _ in range(count):
        words = _WORD.findall(rng.choice(target.seeds))
        for _ in range(rng.choice((1, 1, 2, 4))):
            at = rng.randrange(len(words) + 1)
            match rng.randrange(8):
                case 0:
                    del words[at : at + rng.randint(1, 6)]
                case 1:
                    words[at:at] = words[at : at + rng.randint(1, 12)]
                case 2:
                    words.insert(at, rng.choice(target.words))
                case 3:
                    if data := bytearray(b"".join(words)):
                        data[rng.randrange(len(data))] = rng.randrange(256)
                    words = _WORD.findall(data)
                case _:
                    at = next((later for later in range(at, len(words)) if len(words[later]) > 1), at) if at % 2 else at
                    words[at : at + 1] = [rng.choice(rng.choice((target.words, known)))]
        yield b"".join(words)[:LONGEST_INPUT_BYTES]


def cut(data: bytes) -> list[bytes]:
    """Into pieces, as a network may. The same bytes are always cut in the same way."""
    rng, pieces, start = random.Random(data), [], 0
    while start < len(data):
        pieces.append(data[start : (start := start + rng.choice((1, 2, 3, 7, 40)))])
    return pieces
