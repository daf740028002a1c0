"""A TorchServe archive that holds TorchScript: a .mar, a .tar.gz, or the folder that either unpacks to.

Nothing is unpacked. Members are read by name and written under names of ours, so none can land outside the entry.
"""

import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from io import FileIO
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple, TypeVar, cast

import msgspec
import yaml
from msgspec import Meta, Struct

from trimaran.importer.entry import Entry, ImportOptions, leads_out
from trimaran.model.errors import invalid
from trimaran.model.text_files import decode

T = TypeVar("T")

MANIFEST = "MAR-INF/MANIFEST.json"
_LABELS = "index_to_name.json"
_MAX_TEXT_BYTES = 16 * 1024**2
_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)  # the last, if it is encrypted
# The tensors that TorchServe's image_classifier handler gives to a network and takes from it.
_IMAGE = {"name": "image", "data_type": "TYPE_FP32", "dims": [3, 224, 224]}
_LOGITS = {"name": "logits", "data_type": "TYPE_FP32", "dims": [-1]}


class _Member(NamedTuple):
    size_bytes: int
    open: Callable[[], IO[bytes]]


class _Model(Struct, rename="camel"):
    serialized_file: str = ""
    model_file: str = ""
    handler: str = ""
    model_version: str | float = "1"
    config_file: str = ""


class _Manifest(Struct):
    model: _Model


class _Settings(Struct, rename="camel"):
    batch_size: _Count = 1
    max_batch_delay: _Count = 100  # in milliseconds
    min_workers: _Count = 0


def import_archive(source: Path, entry: Entry, options: ImportOptions) -> None:
    try:
        with ExitStack() as opened:
            _import(_members(source, opened), entry, options)
    except _DAMAGE as error:
        raise invalid(f"'{source}' is damaged, or is not a TorchServe archive: {error}") from None


def _import(members: dict[str, _Member], entry: Entry, options: ImportOptions) -> None:
    model = _read(members, MANIFEST, msgspec.json.decode, _Manifest).model
    if model.serialized_file not in members:
        raise invalid(f"the archive lacks the serializedFile '{model.serialized_file}' that its manifest should name")
    whole = re.fullmatch(r"([0-9]{1,18})(?:\.0)*", str(model.model_version))
    if not whole:
        entry.left_behind.append(f"the version '{model.model_version}', which is no whole number; it is version 1")
    _copy_torchscript(members, model.serialized_file, entry.version_folder(int(whole[1]) if whole else 1) / "model.pt")

    is_classifier = model.handler == "image_classifier"
    inputs = options.inputs or [_IMAGE] * is_classifier
    outputs = [dict(each) for each in options.outputs or [_LOGITS] * is_classifier]
    if not (inputs and outputs):
        raise invalid(
            "TorchScript does not record its tensors' types and shapes; give them in the order of `forward`, without "
            "the batch dimension, as in --input x:FP32:3,224,224 --output y:FP32:10"
        )
    entry.config = {"backend": "pytorch", "input": inputs, "output": outputs}
    _carry_settings(members, model.config_file, entry, options)
    carried = {MANIFEST, model.serialized_file, model.config_file}
    if _LABELS in members and len(outputs) == 1 and (labels := _labels(members)):
        entry.write_labels(outputs[0], labels)
        carried.add(_LABELS)
    handler_file = model.handler.partition(":")[0]
    entry.left_behind.append(
        f"the {'custom ' if handler_file in members else ''}handler '{model.handler}': the model now takes and gives "
        "plain tensors, so do the handler's work in the client, or in Python steps of an ensemble"
    )
    if others := sorted(members.keys() - carried - {handler_file}):
        entry.left_behind.append(f"files that only a handler uses: {', '.join(others)}")


def _members(source: Path, opened: ExitStack) -> dict[str, _Member]:
    """The ordinary files, by their paths from the folder that holds MAR-INF."""
    if source.is_dir():
        files = {str(path.relative_to(source)): path for path in source.rglob("*") if path.is_file()}
        found = {name: _Member(path.stat().st_size, partial(FileIO, path)) for name, path in files.items()}
    elif tarfile.is_tarfile(source):
        tar = opened.enter_context(tarfile.open(source))  # noqa: SIM115 (the stack closes it)
        extract = cast(Callable[[tarfile.TarInfo], IO[bytes]], tar.extractfile)
        found = {each.name: _Member(each.size, partial(extract, each)) for each in tar if each.isfile()}
    else:
        archive = opened.enter_context(zipfile.ZipFile(source))
        infos = (each for each in archive.infolist() if not each.is_dir())
        found = {each.filename: _Member(each.file_size, partial(archive.open, each)) for each in infos}
    found = {name.replace("\\", "/"): member for name, member in found.items()}
    if escaping := next(filter(leads_out, found), None):
        raise invalid(f"the archive's member '{escaping}' leads out of its folder; do not trust this archive")
    manifests = [name for name in found if f"/{name}".endswith(f"/{MANIFEST}")]
    if not manifests:
        raise invalid(f"'{source}' has no {MANIFEST}, so it is not a TorchServe archive")
    top = min(manifests, key=len).removesuffix(MANIFEST)
    return {name.removeprefix(top): member for name, member in found.items() if name.startswith(top)}


def _copy_torchscript(members: dict[str, _Member], name: str, target: Path) -> None:
    if (size_bytes := members[name].size_bytes) > shutil.disk_usage(target.parent).free:
        raise invalid(f"'{name}' unpacks to {size_bytes} bytes, more than the repository's disk has free")
    with members[name].open() as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
    if zipfile.is_zipfile(target):
        with zipfile.ZipFile(target) as saved:
            if any(each.endswith("/constants.pkl") for each in saved.namelist()):
                return
    raise invalid(
        f"'{name}' is not TorchScript, and weights alone need the archive's code; save the model with torch.jit.save, "
        "or write it as a model.py for the pytorch backend"
    )


def _carry_settings(members: dict[str, _Member], name: str, entry: Entry, options: ImportOptions) -> None:
    document = _read(members, name, lambda text: yaml.safe_load(text) or {}, dict[str, Any]) if name else {}
    settings = _read(members, name, yaml.safe_load, _Settings) if document else _Settings()
    entry.config["max_batch_size"] = batch_size = options.batch_size(settings.batch_size)
    if batch_size > 1:
        delay_us = settings.max_batch_delay * 1000 if settings.batch_size > 1 else 0
        entry.config["dynamic_batching"] = {"max_queue_delay_microseconds": delay_us}
    if settings.min_workers:
        entry.config["instance_group"] = [{"count": settings.min_workers}]
    if others := sorted(document.keys() - set(_Settings.__struct_encode_fields__)):
        entry.left_behind.append(f"these settings of {name}: {', '.join(others)}")


def _labels(members: dict[str, _Member]) -> list[str]:
    """Empty unless every class from 0 up has a name. ImageNet's are pairs of an id and a name."""
    document = _read(members, _LABELS, msgspec.json.decode, dict[str, Any])
    names = [document.get(str(index)) for index in range(len(document))]
    names = [name[-1] if name and type(name) is list else name for name in names]
    return cast(list[str], names) if all(type(name) is str for name in names) else []


def _read(members: dict[str, _Member], name: str, parse: Callable[[str], Any], form: type[T]) -> T:
    if name not in members or members[name].size_bytes > _MAX_TEXT_BYTES:
        raise invalid(f"the archive's '{name}' is missing, or larger than {_MAX_TEXT_BYTES} bytes")
    try:
        with members[name].open() as reader:
            return msgspec.convert(parse(decode(reader.read(), name)), form)
    except (msgspec.MsgspecError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise invalid(f"cannot read the archive's '{name}': {error}") from None
