"""Tells a worker where to look for its model's own Python environment."""

from trimaran.host.content_cache import cache_folder
from trimaran.model.options import EnvironmentSpec, ServerOptions
from trimaran.model.settings import ModelSettings
from trimaran.wire.proto.model_config_pb2 import ModelConfig


def environment_spec(config: ModelConfig, settings: ModelSettings, options: ServerOptions) -> EnvironmentSpec | None:
    """An empty EXECUTION_ENV_PATH asks for the server's environment, whatever trimaran.yaml says."""
    setting = config.parameters.get("EXECUTION_ENV_PATH")
    path = "" if setting is None else setting.string_value.strip()
    if config.backend != "python" or not (settings.install_requirements if setting is None else path):
        return None
    return EnvironmentSpec(path=path, cache_dir=str(cache_folder(options)), cache_bytes=options.model_cache_bytes)
