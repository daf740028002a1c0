"""Which backend runs a model: from its config, else its files, else its name."""

from collections.abc import Collection
from typing import NamedTuple

from trimaran.control.config.place import Place, suggest
from trimaran.model.errors import Code
from trimaran.wire.proto.model_config_pb2 import ModelConfig

ENSEMBLE = "ensemble"


class Backend(NamedTuple):
    name: str
    platform: str
    filename: str
    is_supported: bool = False
    uses_gpus: bool = True
    default_cpu_instances: int = 1


# When only its files tell a model's backend, the first match wins.
BACKENDS = (
    Backend("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    Backend("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    Backend("tensorrt", "tensorrt_plan", "model.plan"),
    Backend("onnxruntime", "onnxruntime_onnx", "model.onnx", True, uses_gpus=False, default_cpu_instances=2),
    Backend("openvino", "", "model.xml"),
    Backend("pytorch", "pytorch_libtorch", "model.pt"),
    Backend("python", "", "model.py", True),
    Backend("vllm", "", "model.json"),
    Backend("dali", "", "model.dali"),
    Backend("fil", "", "xgboost.json"),
    Backend("tensorrtllm", "", ""),
)
BY_NAME = {backend.name: backend for backend in BACKENDS}
BY_PLATFORM = {backend.platform: backend for backend in BACKENDS if backend.platform}
BY_FILENAME = {backend.filename: backend for backend in BACKENDS if backend.filename}
_SUPPORTED = [backend.name for backend in BACKENDS if backend.is_supported]


def is_ensemble(config: ModelConfig) -> bool:
    return config.platform == ENSEMBLE


def fill_backend(config: ModelConfig, filenames: Collection[str], root: Place) -> None:
    """Sets `backend`, `platform` and `default_model_filename`. `filenames` are those in the newest version."""
    if is_ensemble(config):
        if config.backend:
            raise root.at("backend").error(
                f"Ensemble model '{config.name}' must have platform type 'ensemble' and empty backend type; "
                "remove this field",
                Code.INTERNAL,
            )
        return
    if config.HasField("ensemble_scheduling") or config.backend == ENSEMBLE:
        raise root.at("backend" if config.backend else "ensemble_scheduling").error(
            f"ensemble scheduling cannot be set for model '{config.name}' whose platform is not ensemble; "
            'write platform: "ensemble" and no backend',
            Code.INTERNAL,
        )

    backend = _named(config, root) or _inferred(config, filenames, root)
    if not backend.is_supported:
        raise root.at("platform" if config.platform and not config.backend else "backend").error(
            f"unable to find backend library for backend '{backend.name}': it is not supported yet; "
            f"the backends are {', '.join(_SUPPORTED)}"
        )
    if backend.platform and config.platform not in ("", backend.platform):
        raise root.at("platform").error(
            f"unexpected 'platform' and 'backend' pair, got:{config.platform}, {backend.name}; "
            f"write '{backend.platform}' or remove this field",
            Code.INTERNAL,
        )
    config.backend = backend.name
    config.platform = config.platform or backend.platform
    config.default_model_filename = config.default_model_filename or backend.filename


def _named(config: ModelConfig, root: Place) -> Backend | None:
    if config.backend:
        if config.backend in BY_NAME:
            return BY_NAME[config.backend]
        fix = suggest(config.backend, _SUPPORTED)
        if config.backend in BY_PLATFORM:
            fix = f'write platform: "{config.backend}"'
        elif config.backend.lower() in ("onnx", "ort"):
            fix = "did you mean 'onnxruntime'?"
        raise root.at("backend").error(f"unable to find backend library for backend '{config.backend}'; {fix}")
    if config.platform and config.platform not in BY_PLATFORM:
        fix = suggest(config.platform, [*BY_PLATFORM, ENSEMBLE])
        if config.platform in BY_NAME:
            fix = f'write backend: "{config.platform}"'
        raise root.at("platform").error(f"unexpected platform type '{config.platform}'; {fix}", Code.INTERNAL)
    return BY_PLATFORM.get(config.platform)


def _inferred(config: ModelConfig, filenames: Collection[str], root: Place) -> Backend:
    candidates = [config.default_model_filename] if config.default_model_filename else filenames
    for filename, backend in BY_FILENAME.items():
        if filename in candidates:
            return backend
    _, dot, suffix = config.name.rpartition(".")
    if dot and suffix in BY_NAME:
        return BY_NAME[suffix]
    usual = " or ".join(BY_NAME[name].filename for name in _SUPPORTED)
    raise root.at("backend").error(
        f"Could not determine backend for model '{config.name}'; "
        f"set backend to one of {', '.join(_SUPPORTED)}, or put {usual} in a version folder",
        Code.INTERNAL,
    )
