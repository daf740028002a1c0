"""A model's two files of settings: as they are, and as they would be with other settings."""

import difflib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trimaran.analyzer.files import replace_files
from trimaran.analyzer.results import Settings
from trimaran.analyzer.tuning import edits
from trimaran.model.errors import invalid
from trimaran.model.text_files import decode
from trimaran.repository.config.folder import CONFIG_FILE, SETTINGS_FILE
from trimaran.repository.config.text import tidy

_BATCHING, _GROUP = "dynamic_batching", ("instance_group", 0)

Texts = dict[str, str]  # by file name


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    saved: dict[str, bytes]  # empty for a file that is not there

    @classmethod
    def read(cls, folder: Path) -> Self:
        paths = (folder / CONFIG_FILE, folder / SETTINGS_FILE)
        return cls(folder, {path.name: path.read_bytes() if path.exists() else b"" for path in paths})

    @property
    def texts(self) -> Texts:
        return {name: tidy(decode(data, self.folder / name)) for name, data in self.saved.items()}

    def edited(self, old: Settings, new: Settings, *, counts_in_group: bool) -> Texts:
        """Instances go in config.pbtxt if `counts_in_group`, where Triton reads them too, and else in trimaran.yaml."""
        config, settings = self.texts[CONFIG_FILE], self.texts[SETTINGS_FILE]
        if new.max_batch_size != old.max_batch_size:
            config = edits.set_field(config, ("max_batch_size",), new.max_batch_size)
        if new.preferred_batch_sizes != old.preferred_batch_sizes:
            config = edits.remove_field(config, (_BATCHING, "preferred_batch_size"))
        if new.max_queue_delay_us not in (None, old.max_queue_delay_us):
            if not edits.has_message(config, (_BATCHING,)):
                config = edits.append(config, f"{_BATCHING} {{}}")
            if new.max_queue_delay_us or old.max_queue_delay_us:
                delay_us = new.max_queue_delay_us or 0
                config = edits.set_field(config, (_BATCHING, "max_queue_delay_microseconds"), delay_us)
        if new.instances != old.instances:
            if not counts_in_group:
                settings = edits.set_key(settings, "instances", new.instances)
            elif edits.has_message(config, _GROUP):
                config = edits.set_field(config, (*_GROUP, "count"), new.instances)
            else:
                config = edits.append(config, f"instance_group [{{ count: {new.instances} }}]")
        for key in ("threads", "latency_target_ms"):
            if (value := getattr(new, key)) not in (None, getattr(old, key)):
                settings = edits.set_key(settings, key, value)
        return {CONFIG_FILE: config, SETTINGS_FILE: settings}

    def diff(self, edited: Texts) -> str:
        lines: list[str] = []
        for name, text in self.texts.items():
            path = f"{self.folder.name}/{name}"
            old, new = (re.findall(r".*\n|.+", each) for each in (text, edited[name]))
            lines += difflib.unified_diff(old, new, path if self.saved[name] else "/dev/null", path)
        diff = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
        return diff.encode(errors="surrogateescape").decode(errors="replace")

    def write(self, edited: Texts) -> None:
        if self.read(self.folder) != self:
            raise invalid(f"the settings in '{self.folder}' were changed meanwhile, so nothing is written")
        changed = [name for name, text in self.texts.items() if edited[name] != text]
        replace_files({self.folder / name: _encode_like(self.saved[name], edited[name]) for name in changed})


def _encode_like(saved: bytes, text: str) -> bytes:
    """With the same encoding, byte order mark and line ending."""
    encoding = json.detect_encoding(saved)
    ending = re.search(r"\r\n?|\n", saved.decode(encoding, "replace"))
    return text.replace("\n", ending[0] if ending else "\n").encode(encoding, "surrogateescape")
