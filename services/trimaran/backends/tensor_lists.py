"""Every tensor that a model takes or gives, in the order of its config, for files that do not declare their own."""

from trimaran.backends.interface import Config
from trimaran.backends.signature import TensorConfig, server_inputs


def model_inputs(config: Config) -> list[str]:
    """The clients' inputs, then those that the server makes."""
    return [*(tensor["name"] for tensor in config["input"]), *server_inputs(config)]


def model_outputs(config: Config) -> dict[str, TensorConfig]:
    """The clients' outputs, then a sequence's states."""
    outputs = {tensor["name"]: tensor for tensor in config["output"]}
    for state in config.get("sequence_batching", {}).get("state", ()):
        outputs.setdefault(state["output_name"], state)
    return outputs
