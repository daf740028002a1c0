"""The parts of a config that several backends read."""

from typing import Any, TypeAlias

from trimaran.backends.interface import Config

TensorConfig: TypeAlias = dict[str, Any]


def model_dims(tensor: TensorConfig) -> list[int]:
    """The dimensions that the model sees, without the batch."""
    return list(tensor["reshape"]["shape"] if "reshape" in tensor else tensor.get("dims", ()))


def model_inputs(config: Config) -> list[str]:
    """The clients' inputs, then those that the server makes."""
    return [*(tensor["name"] for tensor in config["input"]), *sequence_inputs(config), *batch_inputs(config)]


def model_outputs(config: Config) -> dict[str, TensorConfig]:
    """The clients' outputs, then a sequence's states."""
    outputs = {tensor["name"]: tensor for tensor in config["output"]}
    for state in states(config):
        outputs.setdefault(state["output_name"], state)
    return outputs


def states(config: Config) -> list[dict[str, Any]]:
    return list(config.get("sequence_batching", {}).get("state", ()))


def sequence_inputs(config: Config) -> list[str]:
    """The control and state inputs, which the scheduler adds."""
    controls = config.get("sequence_batching", {}).get("control_input", ())
    return [*(control["name"] for control in controls), *(state["input_name"] for state in states(config))]


def batch_inputs(config: Config) -> list[str]:
    return [name for entry in config.get("batch_input", ()) for name in entry["target_name"]]


def ragged_inputs(config: Config) -> set[str]:
    return {tensor["name"] for tensor in config["input"] if tensor.get("allow_ragged_batch")}


def batch_outputs(config: Config) -> dict[str, str]:
    """Each with the input whose shape it follows."""
    return {name: entry["source_input"][0] for entry in config.get("batch_output", ()) for name in entry["target_name"]}


def op_libraries(config: Config) -> list[str]:
    return list(config.get("model_operations", {}).get("op_library_filename", ()))
