"""Decodes text files however an editor or a shell saved them."""

import codecs
import re

# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DOS_END_OF_FILE = "\x1a"


def decode(data: bytes) -> str:
    """Lines end in "\\n". A byte that is not UTF-8 becomes a lone surrogate, which does no harm in a comment."""
    encoding = wide_encoding(data)
    text = data.decode(encoding, "replace") if encoding else data.decode("utf-8", "surrogateescape")
    # Files that were joined have a byte order mark in the middle.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")).rstrip(_DOS_END_OF_FILE)


def has_undecoded_bytes(text: str) -> bool:
    return bool(_UNDECODED.search(text))


def as_windows_1252(text: str) -> str:
    """Reads again, in the likeliest legacy encoding, a text that was not UTF-8."""
    if not has_undecoded_bytes(text):
        return text
    return text.encode("utf-8", "surrogateescape").decode("cp1252", "replace")


def stray_line(text: str) -> tuple[int, str] | None:
    """The number of the first line that a merge or a paste left behind, and the fix."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("<<<<<<< "):
            return number, "this is an unresolved merge conflict; keep one side of it"
        if line.lstrip().startswith("```"):
            return number, "``` is Markdown's code fence; remove this line"
    return None


def wide_encoding(data: bytes) -> str:
    """Empty unless the data is UTF-16 or UTF-32."""
    for mark, encoding in _MARKED_ENCODINGS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero that goes with each ASCII character.
    even_zeros, odd_zeros = data[::2].count(0), data[1::2].count(0)
    if abs(even_zeros - odd_zeros) * 8 <= len(data):
        return ""
    return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
