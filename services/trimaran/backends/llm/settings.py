"""model.json, as Triton's vLLM backend has it: vLLM's engine arguments. `engine` and `chat_template` are Trimaran's."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from trimaran.backends.interface import Config, Model
from trimaran.backends.parameters import load_error, model_path
from trimaran.model.json_fault import json_fault

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # by trimaran.yaml's `precision`


class Source(Struct, frozen=True):
    """Where weights or a tokenizer are."""

    name: str  # an absolute path, or an id on Hugging Face's hub
    revision: str | None
    trust_remote_code: bool

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        is_local = Path(self.name).is_absolute()
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code, "local_files_only": is_local}


class _File(Struct):
    model: str = "."
    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = "auto"
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    max_num_seqs: Annotated[int, Meta(ge=1)] | None = None
    engine: Literal["transformers", "vllm"] | None = None
    chat_template: str | None = None


class Settings(Struct, frozen=True):
    engine: str
    weights: Source
    tokenizer: Source
    chat_template: str | None  # in place of the tokenizer's
    dtype: str
    max_length: int | None
    max_sequences: int | None
    others: dict[str, Any]  # for the engine to use or refuse


def read_settings(model: Model, config: Config, precision: str | None) -> Settings:
    path = model_path(model, config, "model.json")
    try:
        document = json.loads(path.read_bytes())
        file = msgspec.convert(document, _File, strict=False)
    except msgspec.ValidationError as error:
        raise load_error(model, f"{path.name} is not valid: {str(error).replace('`$.', '`')}") from None
    except (ValueError, RecursionError) as error:
        raise load_error(model, f"{path.name} is not JSON: {json_fault(error)}") from None

    def source(key: str, name: str, revision: str | None) -> Source:
        folder = path.parent.absolute() / name
        if folder.is_dir():
            return Source(str(folder), None, file.trust_remote_code)
        if not _HUB_ID.fullmatch(name):
            raise load_error(
                model,
                f"'{key}' in {path.name} is '{name}', which is neither a folder beside that file nor a Hugging Face "
                "id such as openai-community/gpt2",
            )
        return Source(name, revision, file.trust_remote_code)

    template = None
    if file.chat_template is not None:
        try:
            template = (path.parent / file.chat_template).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise load_error(model, f"'chat_template' must name a UTF-8 file beside {path.name}: {error}") from None
    prefers_vllm = config.get("backend") == "vllm" and find_spec("vllm") is not None
    tokenizer_revision = file.tokenizer_revision or (None if file.tokenizer else file.revision)
    return Settings(
        engine=file.engine or ("vllm" if prefers_vllm else "transformers"),
        weights=source("model", file.model, file.revision),
        tokenizer=source("tokenizer", file.tokenizer or file.model, tokenizer_revision),
        chat_template=template,
        dtype=_DTYPES[precision] if precision else {"half": "float16", "float": "float32"}.get(file.dtype, file.dtype),
        max_length=file.max_model_len,
        max_sequences=file.max_num_seqs,
        others={key: value for key, value in document.items() if key not in _File.__struct_fields__},
    )
