"""A model's config as JSON, in the form of Triton's configuration route and of a Python model's `args`."""

from typing import Any

import numpy as np
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from trimaran.model.errors import invalid
from trimaran.wire.proto.model_config_pb2 import ModelConfig

# Protobuf's JSON writes 64-bit integers as strings. Triton turns them back into numbers, except for these.
_SHOWN_AS_STRINGS = {
    "inference.ModelSequenceBatching.InitialState.dims",
    "inference.ModelOptimizationPolicy.Cuda.GraphSpec.Shape.dim",
}


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    return message_to_dict(config)


def config_from_dict(data: dict[str, Any]) -> ModelConfig:
    """Takes field names in snake_case or camelCase, enums as names or numbers, and integers as numbers or strings."""
    if not isinstance(data, dict):
        raise invalid(f"a model configuration must be a JSON object, not {type(data).__name__}")
    try:
        return json_format.ParseDict(data, ModelConfig())
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        # A second line would list every field of the message.
        raise invalid(f"invalid model configuration: {str(error).splitlines()[0]}") from None


def message_to_dict(message: Message) -> dict[str, Any]:
    """Shows every field but the unset messages and the unchosen members of a oneof."""
    shown: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            shown[field.name] = {str(key): _element(value_field, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            shown[field.name] = [_element(field, element) for element in value]
        else:
            shown[field.name] = _element(field, value)
    return shown


def _element(field: Any, value: Any) -> Any:
    if field.message_type:
        return message_to_dict(value)
    if field.enum_type:
        named = field.enum_type.values_by_number.get(value)
        return named.name if named else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return float(str(np.float32(value)))  # 0.1, not 0.10000000149011612
    return str(value) if field.full_name in _SHOWN_AS_STRINGS else value
