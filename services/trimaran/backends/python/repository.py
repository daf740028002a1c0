"""What a model may ask of the model repository."""

from collections.abc import Mapping

from trimaran.backends.python import arguments, context
from trimaran.backends.python.errors import TritonModelException
from trimaran.model.errors import ServingError

_FILE_PREFIX = "file:"


def get_model_dir() -> str:
    """The version folder of the running model."""
    return str(context.backend().model.version_folder.absolute())


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Waits until the model is loaded. `config` is JSON, and `files` has keys such as "file:1/model.onnx"."""
    if not isinstance(files, Mapping | None):
        raise TritonModelException("Failed to load model: files must be a dictionary of paths and their contents")
    contents = {
        arguments.text("a file's path", path).removeprefix(_FILE_PREFIX): _as_bytes(content)
        for path, content in (files or {}).items()
    }
    name, config_json = arguments.text("model_name", model_name), arguments.text("config", config)
    try:
        context.backend().host.load_model(name, config_json, contents)
    except ServingError as error:
        raise TritonModelException(f"Failed to load model: {error}") from None


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    try:
        context.backend().host.unload_model(arguments.text("model_name", model_name), bool(unload_dependents))
    except ServingError as error:
        raise TritonModelException(f"Failed to unload model: {error}") from None


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    """With no version, it asks about the latest."""
    version = arguments.text("model_version", model_version)
    if version and not (version.isdecimal() and int(version) < 2**63):
        raise TritonModelException(
            "Failed to check model readiness: failed to get model version from specified version string "
            f"'{version}', version should be an integral value > 0"
        )
    try:
        return context.backend().host.is_model_ready(arguments.text("model_name", model_name), int(version or -1))
    except ServingError as error:
        raise TritonModelException(f"Failed to check model readiness: {error}") from None


def _as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else bytes(memoryview(content))
