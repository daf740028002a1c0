"""Replaces files so that a reader, or a crash, never finds half of one."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from trimaran.model.errors import invalid


def check_writable(path: Path) -> None:
    """For before a long run, rather than after it."""
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise invalid(f"cannot write '{path}': it is not a plain file; name one")
    if not real.parent.is_dir() or not os.access(real.parent, os.W_OK):
        raise invalid(f"cannot write '{path}': its folder is missing or read-only")


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """None is replaced until all are on disk. Links and permissions stay."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            real = path.resolve()
            drafts[real] = draft = real.with_name(f".{real.name}.{os.getpid()}")
            with draft.open("xb") as file:
                if real.exists():
                    shutil.copymode(real, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise invalid(f"cannot write '{path}': {error.strerror}") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
