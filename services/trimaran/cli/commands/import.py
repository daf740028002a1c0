"""Make a repository entry from a model in another form."""

import argparse
import re
import shlex
import signal
from collections.abc import Callable
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from trimaran.host.terminal import print_line, printable
from trimaran.importer.entry import DEFAULT_MAX_BATCH_SIZE, Entry, ImportOptions, new_entry
from trimaran.importer.hugging_face import TASKS, import_transformers
from trimaran.importer.onnx_file import import_onnx
from trimaran.importer.saved_model import import_saved_model, saved_versions
from trimaran.importer.torchserve import MANIFEST, import_archive
from trimaran.model.batch_axis import runs_whole_requests
from trimaran.model.datatypes import ELEMENT_BYTES, from_config_name, to_config_name
from trimaran.model.errors import invalid
from trimaran.model.tensor import format_shape

_ARCHIVES = (".mar", ".tar.gz", ".tgz")
_SUFFIX = re.compile(r"\.(onnx|mar|tar\.gz|tgz|savedmodel)$", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TENSOR = re.compile(r"(.+):(\w+):((?:-1|[1-9][0-9]{0,17})(?:,(?:-1|[1-9][0-9]{0,17}))*)?")


class _Kind(NamedTuple):
    title: str
    write: Callable[[Path, Entry, ImportOptions], None]
    extra: str  # the pip extra that serving the entry needs
    module: str  # importable if that extra is installed
    options: tuple[str, ...] = ()  # those that apply to it, besides the batch size


_ONNX = _Kind("an ONNX file", import_onnx, "onnx", "onnxruntime")
_SAVED_MODEL = _Kind("a SavedModel", import_saved_model, "tensorflow", "tensorflow", ("signature",))
_ARCHIVE = _Kind("a TorchServe archive", import_archive, "pytorch", "torch", ("inputs", "outputs"))
_FOLDER = _Kind("a transformers folder", import_transformers, "llm", "transformers", ("task",))
_HUB = _Kind("a Hugging Face model", import_transformers, "llm", "transformers", ("task", "revision"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="an .onnx file, a SavedModel's folder, a .mar archive, or a Hugging Face name or folder")
    add("repository", type=Path, help="the folder to add the model to; it is made if need be")
    add("--name", default="", help="the model's name (default: the source's)")
    add("--force", action="store_true", help="replace a model of that name, with all its versions")
    add(
        "--max-batch-size",
        type=_batch_size,
        metavar="ROWS",
        help="let requests share batches of this size; 0 for no batch dimension (default: requests to an ONNX file or "
        f"a SavedModel run one by one; {DEFAULT_MAX_BATCH_SIZE} for a Hugging Face model; an archive's own)",
    )
    add("--signature", default="", help="of a SavedModel: the one to serve (default: serving_default)")
    add("--task", default="", choices=TASKS, help="of a Hugging Face model (default: as its files suggest)")
    add("--revision", default="", help="of a Hugging Face model: a branch, a tag or a commit")
    for role in ("input", "output"):
        remark = f"of a TorchServe archive: an {role} without its batch dimension, as in x:FP32:3,224,224; may repeat"
        add(f"--{role}", dest=f"{role}s", action="append", default=[], type=_tensor, metavar="TENSOR", help=remark)


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up as it does after Ctrl-C
    source, repository = Path(arguments.source), arguments.repository
    options = ImportOptions(**{field.name: getattr(arguments, field.name) for field in fields(ImportOptions)})
    name = arguments.name or _SUFFIX.sub("", source.resolve().name if source.name in ("", "..") else source.name)
    try:
        kind = _kind_of(arguments.source)
        for field in fields(ImportOptions):
            if field.name not in ("max_batch_size", *kind.options) and getattr(options, field.name):
                raise invalid(f"--{field.name.removesuffix('s')} means nothing for {kind.title}; leave it out")
        if source.exists() and source.resolve().is_relative_to(repository.resolve() / name):
            raise invalid(f"the new model would take the place of '{source}' itself; give another --name")
        with new_entry(repository, name, force=arguments.force) as entry:
            kind.write(source, entry, options)
    except OSError as error:
        raise invalid(f"cannot import '{source}' into '{repository}': {error}") from None
    for line in _report(kind, entry, repository):
        print_line(printable(line))
    return 0


def _kind_of(text: str) -> _Kind:
    source = Path(text)
    if source.is_dir():
        if saved_versions(source):
            return _SAVED_MODEL
        if (source / MANIFEST).is_file():
            return _ARCHIVE
        if (source / "config.json").is_file():
            return _FOLDER
        raise invalid(f"'{source}' holds no saved_model.pb, config.json or {MANIFEST}; name a model's own folder")
    if source.is_file():
        if text.lower().endswith(".onnx"):
            return _ONNX
        if text.lower().endswith(_ARCHIVES):
            return _ARCHIVE
        raise invalid(f"'{source}' does not end in .onnx or {', '.join(_ARCHIVES)}; for a SavedModel, name its folder")
    if _SUFFIX.search(text) or not _HUB_NAME.fullmatch(text):
        raise invalid(f"there is no file or folder '{text}', and it is not a Hugging Face name such as OWNER/MODEL")
    return _HUB


def _report(kind: _Kind, entry: Entry, repository: Path) -> list[str]:
    batch = [-1] if entry.config.get("max_batch_size") else []
    lines = [f"Imported {kind.title} as {repository / entry.folder.name}, for the {entry.config['backend']} backend"]
    for role in ("input", "output"):
        for tensor in entry.config.get(role, ()):
            datatype, shape = from_config_name(tensor["data_type"]), format_shape([*batch, *tensor["dims"]])
            lines.append(
                f"  {role} {tensor['name']}: {datatype} {shape}{', optional' if tensor.get('optional') else ''}"
            )
    if runs_whole_requests(entry.config):
        lines.append("Each request runs alone. If no row's answer depends on the other rows, give --max-batch-size")
    lines += [f"Not carried over: {what}" for what in entry.left_behind]
    if not find_spec(kind.module):
        lines.append(f'It needs {kind.module}: run `pip install ".[{kind.extra}]"` in a checkout of Trimaran')
    openai_flag = " --allow-openai" if entry.config["backend"] == "llm" else ""
    return [*lines, f"Serve it with: trimaran serve --model-repository={shlex.quote(str(repository))}{openai_flag}"]


def _batch_size(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, not {text!r}")
    return int(text)


def _tensor(text: str) -> dict[str, Any]:
    """No dims make a scalar."""
    found = _TENSOR.fullmatch(text.replace(" ", ""))
    if not found or found[2].upper() not in ELEMENT_BYTES:
        raise argparse.ArgumentTypeError(
            f"expected NAME:TYPE:DIMS, as in x:FP32:3,-1, not {text!r}; the types are {', '.join(ELEMENT_BYTES)}"
        )
    dims = {"dims": list(map(int, found[3].split(",")))} if found[3] else {"dims": [1], "reshape": {"shape": []}}
    return {"name": found[1], "data_type": to_config_name(found[2].upper()), **dims}
