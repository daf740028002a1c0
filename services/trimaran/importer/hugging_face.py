"""A transformers model, from Hugging Face's hub or from a folder. Only safetensors, JSON and vocabularies are taken."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from importlib import import_module, resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from trimaran.importer.entry import Entry, ImportOptions, copy_file, leads_out
from trimaran.model.errors import invalid, unavailable
from trimaran.model.language import INPUT_TOKENS
from trimaran.model.text_files import decode

T = TypeVar("T")

TASKS = ("embedding", "classification", "generation")
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_DATA = ("*.json", "vocab*.txt", "merges.txt", "*.model", "*.jinja", "bpe.codes", "LICENSE*")
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}
_ACTIVATIONS = ("identity", "sigmoid", "tanh")  # of a cross-encoder
_SENTENCE_SETTINGS = "config_sentence_transformers.json"
_TEXT = {"name": "TEXT", "data_type": "TYPE_STRING", "dims": [1]}


class _Config(Struct):
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    model_type: str = ""
    hidden_size: int = -1
    is_encoder_decoder: bool = False
    problem_type: str | None = None
    origin: str | None = field(default=None, name="_name_or_path")
    # sentence-transformers has kept a cross-encoder's activation in each of these.
    sbert_ce_default_activation_function: str | None = None
    sentence_transformers: dict[str, Any] | None = None
    id2label: dict[int, str] = field(default_factory=lambda: {0: "LABEL_0", 1: "LABEL_1"})  # as in transformers

    @property
    def architecture(self) -> str:
        return (self.architectures or [""])[0]


class _Module(Struct):
    """A step of a sentence-transformers model."""

    type: str
    path: str = ""


class _Source:
    def __init__(self, name: str, revision: str) -> None:
        self.name = name
        self._revision = revision or None
        self._folder = Path(name) if Path(name).is_dir() else None
        if self._folder:
            found = (path for pattern in ("*", "*/*") for path in Path(name).glob(pattern) if path.is_file())
            self.files = sorted(str(path.relative_to(name)) for path in found)
        else:
            with _hub(name) as hub:
                described = hub.model_info(name, revision=self._revision)
            self._revision = described.sha  # so that every file is of one commit
            self.files = sorted(each.rfilename for each in described.siblings)

    def fetch(self, file: str) -> Path:
        if self._folder:
            return self._folder / file
        with _hub(self.name) as hub:
            return Path(hub.hf_hub_download(self.name, file, revision=self._revision))

    def read(self, file: str, form: type[T]) -> T:
        if file not in self.files or leads_out(file):
            raise invalid(f"'{self.name}' has no {file}, which a model for transformers needs")
        try:
            return msgspec.convert(json.loads(decode(self.fetch(file).read_bytes(), file)), form, str_keys=True)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise invalid(f"cannot read {file} of '{self.name}': {error}") from None

    def optional(self, file: str) -> dict[str, Any]:
        return self.read(file, dict[str, Any]) if file in self.files else {}


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import
    try:
        yield import_module("huggingface_hub")
    except Exception as error:  # the hub lets its HTTP library's errors through
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise invalid(
                f"cannot write to Hugging Face's cache: {error}; make room, or move it with HF_HOME"
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise unavailable(
            f"there is no file or folder '{name}', and Hugging Face did not give a model of that name ({reason}); "
            "check the name and the network, and set HF_TOKEN for a private or gated model"
        ) from None


def import_transformers(name: Path, entry: Entry, options: ImportOptions) -> None:
    source = _Source(str(name), options.revision)
    config = source.read("config.json", _Config)
    _require_safe_form(source, config, entry)
    task = options.task or _task(source, config)
    _require_able(source, config, task)
    folder = entry.version_folder()
    if task == "generation":
        if options.max_batch_size is not None:
            raise invalid("--max-batch-size means nothing for a language model; set max_num_seqs in its model.json")
        entry.config = {"backend": "llm"}
        (folder / "model.json").write_text('{\n  "model": "weights"\n}\n')
    else:
        if not (batch_size := options.batch_size()):
            raise invalid(f"a model for {task} takes its texts as a batch; give --max-batch-size of 1 or more")
        entry.config = {"backend": "python", "max_batch_size": batch_size, "dynamic_batching": {}, "input": [_TEXT]}
        (_describe_embedding if task == "embedding" else _describe_classification)(source, config, entry)
        (folder / "model.py").write_bytes(resources.files(__package__).joinpath("text_model.py").read_bytes())
    for file in source.files:
        if _matches(file, _WEIGHTS + _DATA):
            copy_file(source.fetch(file), folder / "weights" / file)


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return "/" not in file and any(fnmatch(file, pattern) for pattern in patterns)


def _require_safe_form(source: _Source, config: _Config, entry: Entry) -> None:
    if not any(_matches(file, _WEIGHTS) for file in source.files):
        raise invalid(
            f"'{source.name}' has no model.safetensors, and other forms of weights can run code as they load; "
            "convert them with transformers' save_pretrained, or import its ONNX file"
        )
    if config.auto_map:
        if not (find_spec("transformers") and config.model_type in import_module("transformers").CONFIG_MAPPING):
            raise invalid(f"'{source.name}' needs its own code, which is never imported; serve it as a Python model")
        entry.left_behind.append(f"its own code; transformers' '{config.model_type}' runs in its place")


def _task(source: _Source, config: _Config) -> str:
    architecture = config.architecture
    if architecture.endswith("ForSequenceClassification"):
        return "classification"
    if "modules.json" in source.files:
        return "embedding"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "generation"
    if architecture.endswith("Model") and any(map(_is_tokenizer, source.files)):
        return "embedding"
    raise invalid(
        f"'{source.name}' is a {architecture or 'model of no stated architecture'}, and the tasks that can be imported "
        f"are {', '.join(TASKS)} of text; give --task if it can do one, or serve it as a Python model"
    )


def _require_able(source: _Source, config: _Config, task: str) -> None:
    """transformers loads whatever part of a checkpoint fits the task, and that part would answer nonsense."""
    head = config.architecture.partition("For")[2] if re.search("For[A-Z]", config.architecture) else ""
    if task == "classification" and not head.endswith("SequenceClassification"):
        raise invalid(f"'{source.name}' has no trained head for classification; import a fine-tuned model")
    if task != "classification" and config.is_encoder_decoder:
        problem = "has an encoder and a decoder, of which only one would run"
    elif task == "generation" and head and not head.endswith(("CausalLM", "ConditionalGeneration")):
        problem = f"is a {config.architecture}, which was not trained to continue a text"
    elif not any(map(_is_tokenizer, source.files)):
        problem = "has no tokenizer"
    else:
        return
    raise invalid(f"'{source.name}' cannot be imported for {task}: it {problem}; serve it as a Python model")


def _is_tokenizer(file: str) -> bool:
    return file.startswith(("tokenizer", "vocab")) or file.endswith(".model")


def _describe_embedding(source: _Source, config: _Config, entry: Entry) -> None:
    settings = {"task": "embedding", "pooling": "mean", "normalize": "false"}
    described = source.optional(_SENTENCE_SETTINGS)
    prompts = described.get("prompts") or {}
    if prompt := prompts.get(described.get("default_prompt_name")):
        settings["prompt"] = prompt
    elif any(prompts.values()):
        entry.left_behind.append(f"its prompts, which clients must put before their texts: {prompts}")
    if "modules.json" not in source.files:
        entry.left_behind.append("how it pools tokens, which it does not say; config.pbtxt has their mean, unscaled")
    for module in source.read("modules.json", list[_Module]) if "modules.json" in source.files else ():
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            pooling = source.read(f"{module.path}/config.json", dict[str, Any])
            if any(prompts.values()) and not pooling.get("include_prompt", True):
                raise invalid(f"'{source.name}' pools without its prompt's tokens, which cannot be imported")
            settings["pooling"] = _pooling(source, pooling)
        elif kind == "Normalize":
            settings["normalize"] = "true"
        elif kind != "Transformer":
            raise invalid(f"'{source.name}' has a {kind} step, which cannot be imported; serve it as a Python model")
    sentences = source.optional("sentence_bert_config.json")
    if sentences.get("max_seq_length"):
        settings["max_tokens"] = str(sentences["max_seq_length"])
    if sentences.get("do_lower_case"):
        settings["lower_case"] = "true"
    entry.config["parameters"] = _parameters(settings)
    entry.config["output"] = [
        {"name": "EMBEDDING", "data_type": "TYPE_FP32", "dims": [config.hidden_size]},
        {"name": INPUT_TOKENS, "data_type": "TYPE_INT32", "dims": [1]},
    ]


def _pooling(source: _Source, described: dict[str, Any]) -> str:
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key, is_on in described.items() if key.startswith(prefix) and is_on]
    modes = modes or [str(described.get("pooling_mode", "mean"))]  # as later releases write it
    if len(modes) > 1 or (mode := _POOLINGS.get(modes[0], modes[0])) not in _POOLINGS.values():
        raise invalid(f"'{source.name}' pools by {' and '.join(modes)}, which cannot be imported")
    return mode


def _describe_classification(source: _Source, config: _Config, entry: Entry) -> None:
    of_cross_encoder = _cross_encoder_activation(source, config)
    scores = {"name": "SCORES", "data_type": "TYPE_FP32", "dims": [len(config.id2label)]}
    entry.write_labels(scores, [label for _, label in sorted(config.id2label.items())])
    entry.config["input"].append({**_TEXT, "name": "TEXT_PAIR", "optional": not of_cross_encoder})
    entry.config["output"] = [{"name": "LABEL", "data_type": "TYPE_STRING", "dims": [1]}, scores]
    activation = of_cross_encoder or _pipeline_activation(config)
    entry.config["parameters"] = _parameters({"task": "classification", "activation": activation})


def _cross_encoder_activation(source: _Source, config: _Config) -> str | None:
    """What sentence-transformers' CrossEncoder applies to the logits, if the model is one of those."""
    described = (config.sentence_transformers or {}) | source.optional(_SENTENCE_SETTINGS)
    if named := described.get("activation_fn") or config.sbert_ce_default_activation_function:
        if (activation := str(named).rpartition(".")[2].lower()) not in _ACTIVATIONS:
            raise invalid(f"'{source.name}' scores with {named}, which cannot be imported; serve it as a Python model")
        return activation
    is_published_as_one = any(name.startswith("cross-encoder/") for name in (source.name, config.origin or ""))
    if is_published_as_one or described.get("model_type") == "CrossEncoder":
        return "sigmoid" if len(config.id2label) == 1 else "identity"
    return None


def _pipeline_activation(config: _Config) -> str:
    """What transformers' text-classification pipeline applies."""
    if config.problem_type == "regression":
        return "identity"
    return "sigmoid" if config.problem_type == "multi_label_classification" or len(config.id2label) == 1 else "softmax"


def _parameters(settings: dict[str, str]) -> dict[str, Any]:
    return {name: {"string_value": value} for name, value in (settings | {"truncate": "false"}).items()}
