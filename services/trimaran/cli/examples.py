"""Write an example model repository, weights included."""

import argparse
import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from trimaran.model.errors import ServingError, invalid, unavailable

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
MANIFEST_NAME = ".trimaran-examples.json"  # what earlier runs wrote, to tell an outdated file from an edited one


class Download(NamedTuple):
    hub_path: str
    sha256: str


DOWNLOADS = {
    "embed_tokenizer/1/tokenizer.json": Download(
        "tokenizer.json", "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"
    ),
    "embed_encoder/1/model.onnx": Download(
        "onnx/model.onnx", "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, help="where to write the repository; running again brings it up to date"
    )
    parser.add_argument("--force", action="store_true", help="also replace example files that you have edited")


def run(arguments: argparse.Namespace) -> int:
    directory: Path = arguments.directory
    try:
        models = write_examples(directory, force=arguments.force)
    except OSError as error:
        raise invalid(f"cannot write the examples to '{directory}': {error}") from error
    if "embed" in models and not all(map(importlib.util.find_spec, ("onnxruntime", "tokenizers"))):
        _warn("'embed' needs ONNX Runtime and tokenizers: pip install 'trimaran[onnx]'")
    print(f"Example models in {directory}: {', '.join(models)}")
    print(f"Serve them with: trimaran serve --model-repository={shlex.quote(str(directory))}")
    return 0


def write_examples(directory: Path, *, force: bool = False) -> list[str]:
    """Returns the models' names. `embed` and its steps are left out if their weights cannot be had."""
    originals = _originals_dir()
    if directory.resolve().is_relative_to(originals):
        raise invalid(f"'{directory}' holds the examples' originals, which stay free of weights; name another folder")
    directory.mkdir(parents=True, exist_ok=True)
    written = _read_manifest(directory)

    def needs_writing(name: str, wanted_sha256: str) -> bool:
        found = _sha256(directory / name) if (directory / name).exists() else None
        if found == wanted_sha256:
            written[name] = wanted_sha256
            return False
        if force or found in (None, written.get(name)):
            return True
        _warn(f"kept '{directory / name}', which differs from the example; --force replaces it")
        return False

    files = {
        str(path.relative_to(originals)): path
        for path in sorted(originals.glob("*/**/*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    try:
        sources = {name: _fetch(each) for name, each in DOWNLOADS.items() if needs_writing(name, each.sha256)}
    except ServingError as error:
        _warn(f"leaving out the 'embed' model: {error.message}")
        sources = {}
        files = {name: path for name, path in files.items() if not name.startswith("embed")}
    sources |= {name: path for name, path in files.items() if needs_writing(name, _sha256(path))}

    for name, source in sources.items():
        # Renamed into place, so that an interrupted run leaves nothing that looks like an edit.
        draft = directory / ".trimaran-examples.draft"
        shutil.copyfile(source, draft)
        written[name] = _sha256(draft)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(directory / name)
    (directory / MANIFEST_NAME).write_text(json.dumps(written, indent=2, sort_keys=True) + "\n")
    return sorted({name.partition("/")[0] for name in files})


def _originals_dir() -> Path:
    """A wheel carries them inside the package. An editable install finds them in the checkout."""
    package = Path(__file__).resolve().parents[1]
    packaged = package / "model_repository"
    return packaged if packaged.is_dir() else package.parents[1] / "model_repository"


def _read_manifest(directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def _fetch(download: Download) -> Path:
    """The verified file in Hugging Face's cache. The network is used only if it is not there yet."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub as hub  # noqa: PLC0415 (it reads the variable above on import, and is slow to load)

    cached = hub.try_to_load_from_cache(HUB_MODEL, download.hub_path)
    if isinstance(cached, str) and _sha256(Path(cached)) == download.sha256:
        return Path(cached)
    try:
        # With no network this fails at once, where the download would retry for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(HUB_MODEL, download.hub_path))
        print(f"Downloading {download.hub_path} of {HUB_MODEL} from Hugging Face", file=sys.stderr)
        path = Path(hub.hf_hub_download(HUB_MODEL, download.hub_path, force_download=isinstance(cached, str)))
    except Exception as error:  # the hub lets its HTTP library's errors through
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise unavailable(
            f"could not download {HUB_MODEL} from Hugging Face ({reason}). Run this again when the network is back."
        ) from error
    if (found := _sha256(path)) != download.sha256:
        raise invalid(f"{download.hub_path} of {HUB_MODEL} has SHA-256 {found}, not the expected {download.sha256}.")
    return path


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
