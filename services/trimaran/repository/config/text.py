"""What editors, merges and pastes leave in config.pbtxt, trimaran.yaml and label files."""

import re

from trimaran.model.text_files import has_undecoded_bytes

READ_AS_WINDOWS_1252 = "is not UTF-8 and is read as Windows-1252; save it as UTF-8"


def tidy(text: str) -> str:
    """Ends lines in "\\n", and drops the byte order marks inside joined files and DOS's end of file."""
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")).rstrip("\x1a")


def as_windows_1252(text: str) -> str:
    """For a text that was not UTF-8. Whoever uses more of it than its ASCII warns with READ_AS_WINDOWS_1252."""
    return text.encode(errors="surrogateescape").decode("cp1252", "replace") if has_undecoded_bytes(text) else text


def stray_line(text: str) -> tuple[int, str] | None:
    """The number of the first line that a merge or a paste left behind, and the fix."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("<<<<<<< "):
            return number, "this is an unresolved merge conflict; keep one side of it"
        if line.lstrip().startswith("```"):
            return number, "``` is Markdown's code fence; remove this line"
    return None
