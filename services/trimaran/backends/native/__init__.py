"""Models that are shared libraries, behind the C interface in include/trimaran.h."""

from pathlib import Path


def native_include_dir() -> Path:
    """The folder that holds trimaran.h, for a compiler's -I."""
    return Path(__file__).with_name("include")
