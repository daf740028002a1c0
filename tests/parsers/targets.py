"""What the property tests and the fuzzer share: a check that holds for any bytes, and good inputs to start from."""

import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

LONGEST_INPUT_BYTES = 4096
_WORD = re.compile(rb'"[^"\n]*"|[\w.+-]+|.', re.DOTALL)
_NUMBER = re.compile(rb"(?<!\w)-?[0-9.]+(?!\w)")

NUMBERS = b"0 1 -1 2 255 256 0.5 -0 1e999 1e-999 1e39 NaN -Infinity 2147483648 9223372036854775808".split()
NUMBERS += [b"18446744073709551616", b"-9223372036854775809", b"9" * 400, b"0." + b"0" * 320 + b"1"]
BINARY = [bytes([byte]) * count for byte in (0, 1, 0x7F, 0x80, 0xFF) for count in (1, 4, 9)]


class Target(NamedTuple):
    check: Callable[[bytes], bool]  # raises on a fault, and returns whether the parser accepted the input
    seeds: list[bytes]  # each is accepted
    words: list[bytes]  # worth trying anywhere in them


def mutations(target: Target, count: int, seed: int) -> Iterator[bytes]:
    """Each awkward number in each number's place, and then `count` inputs that are damaged at random."""
    for data in target.seeds:
        for found in _NUMBER.finditer(data):
            yield from (data[: found.start()] + number + data[found.end() :] for number in NUMBERS)
    rng = random.Random(seed)
    for _ in range(count):
        data = rng.choice(target.seeds)
        for _ in range(rng.choice((1, 1, 2, 4))):
            data = damage(data, target, rng)
        yield data


def damage(data: bytes, target: Target, rng: random.Random) -> bytes:
    """One change. Most are to whole words, since a document that stays well formed gets further."""
    words = _WORD.findall(data) or [b""]
    at = rng.randrange(len(words))
    match rng.randrange(10):
        case 0:
            del words[at : at + rng.randint(1, 6)]
        case 1:
            words[at:at] = words[at : at + rng.randint(1, 12)]
        case 2:
            words.insert(at, rng.choice(target.words))
        case 3:
            at = rng.randrange(len(data) + 1)
            words = [data[:at], rng.randbytes(1), data[at + 1 :]]
        case 4 | 5 if numbers := [index for index, word in enumerate(words) if _NUMBER.fullmatch(word)]:
            words[rng.choice(numbers)] = rng.choice(NUMBERS)
        case 6 | 7:
            words[at] = rng.choice(_WORD.findall(rng.choice(target.seeds)))
        case _:
            words[rng.choices(range(len(words)), [len(word) + 1 for word in words])[0]] = rng.choice(target.words)
    return b"".join(words)[:LONGEST_INPUT_BYTES]


def cut(data: bytes) -> list[bytes]:
    """Into pieces, as a network may. The same bytes are always cut in the same way."""
    rng, pieces, start = random.Random(data), [], 0
    while start < len(data):
        pieces.append(data[start : (start := start + rng.choice((1, 2, 3, 7, 40)))])
    return pieces
