"""What a server says of a model. Only metadata is asked of every server: the rest are Triton's extensions."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from trimaran.client.endpoint import Target
from trimaran.client.values import InputSpec
from trimaran.model.errors import ServingError

Document = dict[str, Any]


class MetadataClient(Protocol):
    """Each answer is in the form that HTTP gives it. Raises ServingError."""

    target: Target

    def server_metadata(self) -> Document: ...
    def metadata(self) -> Document: ...
    def config(self) -> Document: ...
    def statistics(self) -> Document: ...


@dataclass(frozen=True)
class ModelInfo:
    server: str  # its name and version
    takes_binary: bool
    inputs: list[InputSpec]
    config: Document  # empty if the server does not tell

    @property
    def is_decoupled(self) -> bool:
        return bool(self.config.get("model_transaction_policy", {}).get("decoupled"))

    @property
    def has_sequences(self) -> bool:
        """Whether a client must send them. An iterative sequence is one request."""
        return "sequence_batching" in self.config and not self.config["sequence_batching"].get("iterative_sequence")

    @property
    def has_text_sequence_ids(self) -> bool:
        inputs = self.config.get("sequence_batching", {}).get("control_input", [])
        return any(control.get("data_type") == "TYPE_STRING" for each in inputs for control in each["control"])

    @property
    def steps(self) -> list[str]:
        return [step["model_name"] for step in self.config.get("ensemble_scheduling", {}).get("step", [])]

    def is_batched(self, spec: InputSpec) -> bool:
        return spec.shape[:1] == (-1,) and bool(self.config.get("max_batch_size", not self.config))


def describe(client: MetadataClient) -> ModelInfo:
    try:
        inputs = msgspec.convert(client.metadata()["inputs"], list[InputSpec], strict=False)
    except (KeyError, msgspec.ValidationError) as error:
        raise client.target.endpoint.not_a_server() from error
    server: Document = {}
    config: Document = {}
    with suppress(ServingError):
        server = client.server_metadata()
    with suppress(ServingError):
        config = client.config()
    optional = {each["name"] for each in config.get("input", []) if each.get("optional")}
    inputs = [msgspec.structs.replace(spec, is_optional=spec.name in optional) for spec in inputs]
    name = f"{server.get('name', '')} {server.get('version', '')}".strip()
    return ModelInfo(name, not server or "binary_tensor_data" in server.get("extensions", []), inputs, config)
