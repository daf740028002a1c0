"""Printing what users have written."""

import sys


def print_line(line: str) -> None:
    """Escapes what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))
