"""Results go to standard output, and progress to standard error."""

import sys
from collections.abc import Sequence


def verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else 'MISSED'}"


def print_table(titles: Sequence[str], rows: list[list[str]]) -> None:
    """In Markdown, aligned so that it reads well as it is."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    print()
    for row in (titles, ["-" * width for width in widths], *rows):
        print(f"| {' | '.join(map(str.ljust, row, widths))} |", flush=True)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
