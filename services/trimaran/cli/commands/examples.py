"""Write an example model repository, weights included."""

import argparse
import importlib.util
import json
import os
import shlex
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from trimaran.model.errors import ServingError, invalid, unavailable
from trimaran.model.manifest import file_hash

MANIFEST_NAME = ".trimaran-examples.json"  # what earlier runs wrote, to tell an outdated file from an edited one


class Download(NamedTuple):
    hub_path: str
    sha256: str


class HubExample(NamedTuple):
    """An example with files from Hugging Face. The names of its steps begin with its own."""

    hub_model: str
    downloads: dict[str, Download]  # by their place in the repository
    extra: str
    modules: tuple[str, ...]  # what it needs of the extra
    is_optional: bool = False


HUB_EXAMPLES = {
    "embed": HubExample(
        "Xenova/all-MiniLM-L6-v2",
        {
            "embed_tokenizer/1/tokenizer.json": Download(
                "tokenizer.json", "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"
            ),
            "embed_encoder/1/model.onnx": Download(
                "onnx/model.onnx", "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
            ),
        },
        extra="onnx",
        modules=("onnxruntime", "tokenizers"),
    ),
    "resnet50": HubExample(
        "microsoft/resnet-50",
        {
            "resnet50_labels/1/config.json": Download(
                "config.json", "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e"
            ),
            "resnet50_network/1/model.safetensors": Download(
                "model.safetensors", "9c6061af1f450bb0847e529fd742aa5066017be379c71bbf5546b198e5b13a1e"
            ),
        },
        extra="pytorch",
        modules=("torch", "safetensors", "PIL"),
        is_optional=True,
    ),
    "chat": HubExample(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {
            f"chat/1/{name}": Download(name, sha256)
            for name, sha256 in {
                "config.json": "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
                "generation_config.json": "87b916edaaab66b3899b9d0dd0752727dff6666686da0504d89ae0a6e055a013",
                "model.safetensors": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
                "tokenizer.json": "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
                "tokenizer_config.json": "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
            }.items()
        },
        extra="llm",
        modules=("torch", "transformers"),
        is_optional=True,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, help="where to write the repository; running again brings it up to date"
    )
    parser.add_argument("--force", action="store_true", help="also replace example files that you have edited")
    parser.add_argument(
        "--with",
        dest="optional",
        action="append",
        default=[],
        choices=[name for name, example in HUB_EXAMPLES.items() if example.is_optional],
        help="add an optional example: resnet50 labels photographs, with PyTorch and 100 MB of weights; "
        "chat is a small language model, with transformers and 270 MB",
    )


def run(arguments: argparse.Namespace) -> int:
    directory: Path = arguments.directory
    try:
        models = write_examples(directory, force=arguments.force, optional=arguments.optional)
    except OSError as error:
        raise invalid(f"cannot write the examples to '{directory}': {error}") from error
    for name, example in HUB_EXAMPLES.items():
        missing = [module for module in example.modules if not importlib.util.find_spec(module)]
        if name in models and missing:
            command = f'`pip install ".[{example.extra}]"` in a checkout of Trimaran'
            _warn(f"'{name}' needs {' and '.join(missing)}: run {command}")
    print(f"Example models in {directory}: {', '.join(models)}")
    print(f"Serve them with: trimaran serve --model-repository={shlex.quote(str(directory))}")
    return 0


def write_examples(directory: Path, *, force: bool = False, optional: Collection[str] = ()) -> list[str]:
    """Returns the models' names. An example and its steps are left out if their weights cannot be had.

    An optional example is written if it is asked for, or is there already.
    """
    originals = _originals_dir()
    if directory.resolve().is_relative_to(originals):
        raise invalid(f"'{directory}' holds the examples' originals, which stay free of weights; name another folder")
    directory.mkdir(parents=True, exist_ok=True)
    written = _read_manifest(directory)

    def needs_writing(name: str, wanted_sha256: str) -> bool:
        found = file_hash(directory / name) if (directory / name).exists() else None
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
    sources: dict[str, Path] = {}
    for model, example in HUB_EXAMPLES.items():
        if not example.is_optional or model in optional or (directory / model).is_dir():
            outdated = {name: each for name, each in example.downloads.items() if needs_writing(name, each.sha256)}
            try:
                sources |= {name: _fetch(example.hub_model, each) for name, each in outdated.items()}
                continue
            except ServingError as error:
                if model in optional:
                    raise
                _warn(f"leaving out the '{model}' model: {error.message}")
        files = {name: path for name, path in files.items() if not name.startswith(model)}
    sources |= {name: path for name, path in files.items() if needs_writing(name, file_hash(path))}

    for name, source in sources.items():
        # Renamed into place, so that an interrupted run leaves nothing that looks like an edit.
        draft = directory / ".trimaran-examples.draft"
        shutil.copyfile(source, draft)
        written[name] = file_hash(draft)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(directory / name)
    (directory / MANIFEST_NAME).write_text(json.dumps(written, indent=2, sort_keys=True) + "\n")
    return sorted({name.partition("/")[0] for name in files})


def _originals_dir() -> Path:
    """A wheel carries them inside the package. An editable install finds them in the checkout."""
    package = Path(__file__).resolve().parents[2]
    packaged = package / "model_repository"
    return packaged if packaged.is_dir() else package.parents[1] / "model_repository"


def _read_manifest(directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def _fetch(hub_model: str, download: Download) -> Path:
    """The verified file in Hugging Face's cache. The network is used only if it is not there yet."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub as hub  # noqa: PLC0415 (it reads the variable above on import, and is slow to load)

    cached = hub.try_to_load_from_cache(hub_model, download.hub_path)
    if isinstance(cached, str) and file_hash(Path(cached)) == download.sha256:
        return Path(cached)
    try:
        # With no network this fails at once, where the download would retry for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(hub_model, download.hub_path))
        print(f"Downloading {download.hub_path} of {hub_model} from Hugging Face", file=sys.stderr)
        path = Path(hub.hf_hub_download(hub_model, download.hub_path, force_download=isinstance(cached, str)))
    except Exception as error:  # the hub lets its HTTP library's errors through
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise unavailable(
            f"could not download {hub_model} from Hugging Face ({reason}). Run this again when the network is back."
        ) from error
    if (found := file_hash(path)) != download.sha256:
        raise invalid(f"{download.hub_path} of {hub_model} has SHA-256 {found}, not the expected {download.sha256}.")
    return path


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
